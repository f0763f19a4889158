"""Routes that erase and export a customer. Names are in the body, which access logs omit."""

from fastapi import Response

from delta_agents.server.api.schemas import Body, Name, build_response
from delta_agents.server.web.routing import CurrentCaller, Routes
from delta_agents.store.maintenance.erasure import Erased

routes = Routes(tags=["operations"])


class EraseBody(Body):
    key: Name | None = None
    account: Name | None = None
    vacuum: bool = True


class ExportBody(Body):
    key: Name


@routes("POST", "/v1/erase", "manage", name="erase", response_model=Erased)
async def erase_customer(caller: CurrentCaller, body: EraseBody) -> Response:
    """Abort the work of a key or an account, and permanently delete all its data."""
    return build_response(
        await caller.delta.erase(key=body.key, account=body.account, vacuum=body.vacuum)
    )


@routes("POST", "/v1/export", "manage", name="export_key", response_model=dict[str, object])
async def export_key(caller: CurrentCaller, body: ExportBody) -> Response:
    """All that erasing the key would delete. It needs an admin, since it has `deps` and prompts."""
    return build_response(await caller.delta.export_key(body.key))
