"""Errors as a client sees them: RFC 9457 problem details, with a stable `code`."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from delta_agents import errors
from delta_agents.text import replace_surrogates, truncate_text

MEDIA_TYPE = "application/problem+json"
_BY_ERROR: dict[type[Exception], tuple[int, str]] = {
    errors.AgentBusyError: (409, "agent_busy"),
    errors.ConflictError: (409, "conflict"),
    errors.NotFoundError: (404, "not_found"),
    errors.InvalidArgumentError: (422, "invalid_argument"),
    errors.ConfigurationError: (422, "configuration"),
    errors.LimitError: (413, "limit"),
    errors.StoreError: (503, "store_unavailable"),
    errors.DeltaError: (503, "unavailable"),
}


class ProblemDetails(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str


class ProblemError(HTTPException):
    """A refusal by the server itself."""

    def __init__(
        self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, replace_surrogates(detail), headers)
        self.code = code

    @property
    def title(self) -> str:
        return HTTPStatus(self.status_code).phrase

    def as_json(self) -> Response:
        body = ProblemDetails(
            title=self.title, status=self.status_code, code=self.code, detail=self.detail
        )
        return Response(body.model_dump_json(), self.status_code, self.headers, MEDIA_TYPE)


def build_forbidden_error(detail: str) -> ProblemError:
    return ProblemError(403, "forbidden", detail)


def to_problem_error(error: Exception) -> ProblemError:
    if isinstance(error, ProblemError):
        return error
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).name.lower()
        return ProblemError(error.status_code, code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        faults = [
            f"{truncate_text('.'.join(map(str, violation['loc'])), 100)}: {violation['msg']}"
            for violation in error.errors()[:5]
        ]
        return ProblemError(422, "invalid_argument", "; ".join(faults))
    for kind, (status, code) in _BY_ERROR.items():
        if isinstance(error, kind):
            # A store error includes the store's location, which only the operator's log may show.
            detail = "the store is unavailable; try again" if kind is errors.StoreError else error
            return ProblemError(
                status, code, str(detail), {"Retry-After": "1"} if status == 503 else {}
            )
    return ProblemError(500, "internal", "the server failed; its log says where")
