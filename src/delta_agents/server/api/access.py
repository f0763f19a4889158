"""Tokens, and the description of the API."""

from functools import lru_cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi

from delta_agents.server import problems, tokens
from delta_agents.server.api.schemas import (
    Listing,
    NewToken,
    TokenBody,
    as_budget,
    build_listing_response,
    build_response,
)
from delta_agents.server.tokens import Token
from delta_agents.server.web.middleware import get_path_prefix
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(tags=["access"])


@routes("GET", "/v1/whoami", "read", name="whoami", response_model=Token)
async def whoami(caller: CurrentCaller) -> Response:
    """The caller's own name, role and limits."""
    return build_response(caller.token)


@routes("GET", "/v1/tokens", "manage", name="list_tokens", response_model=Listing[Token])
async def list_tokens(caller: CurrentCaller) -> Response:
    """Every token, revoked ones included."""
    return build_listing_response(await tokens.list(caller.delta))


@routes(
    "POST", "/v1/tokens", "manage", name="create_token", response_model=NewToken, status_code=201
)
async def create_token(caller: CurrentCaller, body: TokenBody) -> Response:
    """Make a token. Its secret is in this answer and nowhere else."""
    options: dict[str, Any] = dict(body) | {"max_budget": as_budget(body.max_budget)}
    return build_response(NewToken(*await tokens.create(caller.delta, **options)), 201)


@routes("DELETE", "/v1/tokens/{token_id}", "manage", name="revoke_token", response_model=Token)
async def revoke_token(caller: CurrentCaller, token_id: str) -> Response:
    """End a token, with its console sessions and event streams."""
    return build_response(await tokens.revoke(caller.delta, token_id))


@routes("GET", "/openapi.json", "read", name="describe", include_in_schema=False)
async def describe(request: Request) -> Response:
    return build_response(
        _build_openapi_document(request.app)
        | {"servers": [{"url": get_path_prefix(request) or "/"}]}
    )


@lru_cache(maxsize=1)
def _build_openapi_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title="Delta Agents", version=version("delta-agents"), routes=app.routes)
    components = document["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    # Every error is a problem details object, so FastAPI's error schema never applies.
    del components["schemas"]["HTTPValidationError"], components["schemas"]["ValidationError"]
    components["schemas"]["Problem"] = problems.ProblemDetails.model_json_schema()
    content = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["4XX"] = {"description": "Refused.", "content": content}
            operation["responses"]["503"] = {"description": "Try again.", "content": content}
    return document | {"security": [{"token": []}]}
