"""At-least-once notification of pending decisions to a URL, across restarts."""

import asyncio
import base64
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from itertools import count

import httpx2
from pydantic_core import to_json

from delta_agents.engine import Delta
from delta_agents.errors import ConfigurationError, DeltaError, NotFoundError
from delta_agents.limits import PAGE_SIZE
from delta_agents.records import Approval, Event, Unresolved
from delta_agents.server.webhooks.lease import Lease, LeaseLostError
from delta_agents.store.tasks import cursors
from delta_agents.text import compute_digest

log = logging.getLogger("delta_agents.server")
type PendingDecision = Approval | Unresolved
_TIMEOUT_SECONDS = 10
"""Shorter than the lease, which is renewed before each request."""
_STANDBY_SECONDS = 1
_MAX_BACKOFF_SECONDS = 60
_MAX_REJECTIONS = 10
_SECRET_BYTES = 16
_PAYLOAD_FIELDS = ("id", "task_id", "root_id", "agent", "key", "action", "why")
"""Not the arguments: they may hold customers' data, and a hook often ends in a chat room."""


class Webhook:
    """Requests are signed as the Standard Webhooks specification says.

    Args:
        url: Where to POST.
        secret: `whsec_` and a key in base64, or else text that is the key.
        backoff_ms: Before the first retry, then doubling up to a minute.
    """

    def __init__(self, url: str, secret: str, *, backoff_ms: int = 1000) -> None:
        try:
            target = httpx2.URL(url)
        except httpx2.InvalidURL:
            target = httpx2.URL()
        if target.scheme not in ("http", "https") or not target.host:
            raise ConfigurationError("the webhook's URL must start with https:// or http://")
        self._url, self._key, self._backoff_ms = url, _decode_signing_key(secret), backoff_ms
        # A URL can itself be a secret, so the store gets a digest.
        self._cursor = f"webhook:{compute_digest(url)}"

    @asynccontextmanager
    async def sending(self, delta: Delta) -> AsyncIterator[None]:
        """Deliver notifications while the block runs. Only one process delivers at a time.

        Args:
            delta: The open engine whose pending decisions are delivered.
        """
        # The transport, unlike a client, logs no URL and follows no redirect.
        async with httpx2.AsyncHTTPTransport() as transport:
            lease = Lease(delta, self._cursor)
            sender = asyncio.create_task(self._run_sender(lease, transport))
            try:
                yield
            finally:
                sender.cancel()
                with suppress(asyncio.CancelledError):
                    await sender
                with suppress(DeltaError):
                    await lease.release_lease()

    async def _run_sender(self, lease: Lease, transport: httpx2.AsyncHTTPTransport) -> None:
        while True:
            try:
                if await lease.try_acquire():
                    async with asyncio.TaskGroup() as group:
                        group.create_task(lease.renew_forever())
                        group.create_task(self._follow_events(lease, transport))
            except* LeaseLostError:
                log.info("another process has taken over the webhook")
            except* Exception as errors:
                log.warning("the webhook paused after a %s", type(errors.exceptions[0]).__name__)
            await asyncio.sleep(_STANDBY_SECONDS)

    async def _follow_events(self, lease: Lease, transport: httpx2.AsyncHTTPTransport) -> None:
        delta, notified_ids = lease.delta, set[str]()
        if lease.position == cursors.UNSTARTED:
            horizon = await delta.last_event_id()
            async for decision in _iter_pending_decisions(delta):
                await self._deliver_notice(lease, transport, decision.id, decision.task_id)
                notified_ids.add(decision.id)
            lease.position = horizon
            await lease.renew_lease()
        async with aclosing(delta.events(after=lease.position)) as events:
            async for event in events:
                decision_id = _get_decision_id(event)
                if decision_id and decision_id not in notified_ids:
                    await self._deliver_notice(lease, transport, decision_id, event.task_id)
                is_threshold = event.kind == "account_threshold"
                if is_threshold:
                    await self._deliver_threshold(lease, transport, event)
                lease.position = event.id
                if decision_id or is_threshold:
                    await lease.renew_lease()

    async def _deliver_notice(
        self, lease: Lease, transport: httpx2.AsyncHTTPTransport, decision_id: str, task_id: str
    ) -> None:
        async def build_body() -> bytes | None:
            if (decision := await _find_decision(lease.delta, decision_id, task_id)) is None:
                return None
            kind = "approval.requested" if isinstance(decision, Approval) else "outcome.unknown"
            data = {name: getattr(decision, name) for name in _PAYLOAD_FIELDS}
            return to_json({"type": kind, "timestamp": decision.created_at, "data": data})

        await self._post_with_retries(lease, transport, decision_id, build_body)

    async def _deliver_threshold(
        self, lease: Lease, transport: httpx2.AsyncHTTPTransport, event: Event
    ) -> None:
        notice_id = f"threshold_{compute_digest(event.task_id, event.seq)}"

        async def build_body() -> bytes | None:
            try:
                await lease.delta.inspect(event.task_id, detail=False)
            except NotFoundError:
                return None  # The customer was erased meanwhile.
            data = {"id": notice_id, "period": None, **event.data}
            return to_json({"type": "account.threshold", "timestamp": event.at, "data": data})

        await self._post_with_retries(lease, transport, notice_id, build_body)

    async def _post_with_retries(
        self,
        lease: Lease,
        transport: httpx2.AsyncHTTPTransport,
        notice_id: str,
        build_body: Callable[[], Awaitable[bytes | None]],
    ) -> None:
        """Retry until the receiver accepts the notification, or `build_body` returns None."""
        refusals = 0
        for attempt in count():
            if (body := await build_body()) is None:
                return
            await lease.renew_lease()
            status = await self._post_notice(transport, notice_id, body)
            if 200 <= status < 300:
                return
            refusals += 300 <= status < 500 and status not in (408, 429)
            if refusals >= _MAX_REJECTIONS:  # One rejected notification must not block the others.
                log.error("the webhook refused %s %d times, so it is skipped", notice_id, refusals)
                return
            log.warning("the webhook did not take %s (%s)", notice_id, status or "no answer")
            delay = self._backoff_ms / 1000 * 2 ** min(attempt, 20)
            await asyncio.sleep(min(delay, _MAX_BACKOFF_SECONDS))

    async def _post_notice(
        self, transport: httpx2.AsyncHTTPTransport, notice_id: str, body: bytes
    ) -> int:
        """Post the notification, and return the HTTP status, or 0 if there is no response."""
        now = str(int(time.time()))
        signature = hmac.digest(self._key, f"{notice_id}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "user-agent": "delta-agents",
            "webhook-id": notice_id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        request = httpx2.Request("POST", self._url, headers=headers, content=body)
        if (url := request.url).userinfo:
            request = next(httpx2.BasicAuth(url.username, url.password).auth_flow(request))
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                response = await transport.handle_async_request(request)
                await response.aclose()
        except httpx2.HTTPError, OSError:
            return 0
        return response.status_code


def _decode_signing_key(secret: str) -> bytes:
    key = secret.encode()
    if secret.startswith("whsec_"):
        try:
            key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        except ValueError:
            raise ConfigurationError("the webhook's secret is not base64 after whsec_") from None
    if len(key) < _SECRET_BYTES:
        raise ConfigurationError(
            f"the webhook needs a secret of at least {_SECRET_BYTES} bytes; set "
            "DELTA_WEBHOOK_SECRET=whsec_$(openssl rand -base64 24)"
        )
    return key


def _get_decision_id(event: Event) -> str | None:
    """The id of the approval or unknown outcome that an event opens."""
    field = {"approval_requested": "id", "call_lost": "unknown"}.get(event.kind)
    return event.data.get(field) if field else None


async def _iter_pending_decisions(
    delta: Delta, task_id: str | None = None
) -> AsyncIterator[PendingDecision]:
    for listing in (delta.approvals, delta.unresolved):
        after: str | None = "0"
        while after:
            page = await listing(task_id=task_id, after=after, limit=PAGE_SIZE)
            for decision in page:
                yield decision
            after = page.next


async def _find_decision(delta: Delta, decision_id: str, task_id: str) -> PendingDecision | None:
    # An unknown outcome moves to the task that retries its own, so all of those are searched.
    with suppress(NotFoundError):  # The task was pruned.
        for within in (task_id, None) if decision_id.startswith("call_") else (task_id,):
            if matches := [
                decision
                async for decision in _iter_pending_decisions(delta, within)
                if decision.id == decision_id
            ]:
                return matches[0]
    return None
