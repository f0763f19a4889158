"""Election of the process that sends a webhook's notifications."""

import asyncio
import secrets
from contextlib import suppress

from delta_agents.engine import Delta
from delta_agents.server import storage
from delta_agents.store.tasks import cursors

_LEASE_SECONDS = 15


class LeaseLostError(Exception):
    pass


class Lease:
    """The exclusive right to send, and the journal position that delivery has reached."""

    def __init__(self, delta: Delta, name: str) -> None:
        self.delta, self.position = delta, cursors.UNSTARTED
        self._claim = (name, secrets.token_hex(10))

    async def try_acquire(self) -> bool:
        position = await storage.run_transaction(
            self.delta,
            lambda tx, now: cursors.claim_cursor(tx, *self._claim, now, _compute_expiry(now)),
        )
        if position is not None:
            self.position = position
        return position is not None

    async def renew_lease(self) -> None:
        if not await storage.run_transaction(
            self.delta,
            lambda tx, now: cursors.advance_cursor(
                tx, *self._claim, self.position, _compute_expiry(now)
            ),
        ):
            raise LeaseLostError

    async def renew_forever(self) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 3)
            await self.renew_lease()

    async def release_lease(self) -> None:
        with suppress(LeaseLostError):
            await self.renew_lease()
            await storage.run_transaction(
                self.delta, lambda tx, _: cursors.release_cursor(tx, *self._claim)
            )


def _compute_expiry(now: int) -> int:
    return now + _LEASE_SECONDS * 1000
