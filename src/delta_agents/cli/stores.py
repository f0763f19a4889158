"""Finding the store that a command names, without creating one."""

import os
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from delta_agents import ConfigurationError, Delta, StoreError
from delta_agents.store.opening import DEFAULT_STORE, create_driver
from delta_agents.store.sqlite.database_file import MEMORY


@asynccontextmanager
async def open_client(store: str | None) -> AsyncIterator[Delta]:
    """An engine with no agents, which never claims a task."""
    async with Delta(agents=[], store=await require_existing_store(store)) as delta:
        yield delta


async def require_existing_store(store: str | None) -> str:
    """Raise if the store is missing, so that a mistyped path does not create an empty one."""
    selected_store = (os.environ.get("DELTA_STORE") or DEFAULT_STORE) if store is None else store
    if not await create_driver(selected_store).store_exists():
        raise StoreError(
            f"there is no store at {create_driver(selected_store).location}. "
            "Name your app's store with "
            "--store or $DELTA_STORE, or run this in the folder where the app runs."
        )
    return selected_store


async def is_shared(delta: Delta) -> bool:
    """Whether another process can reach what this engine stores."""
    return (await delta.health()).store != MEMORY


async def format_store_option(delta: Delta) -> str:
    """What a suggested command must add to find this engine's store."""
    location = (await delta.health()).store
    with suppress(ConfigurationError):
        if location == create_driver(None).location:
            return ""
    # A URL's location has no user or password, so it would not work as it is.
    return " --store URL" if "://" in location else f" --store {shlex.quote(location)}"
