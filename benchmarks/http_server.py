"""The agent behind the HTTP API: `http_server.py STORE`. The token is `$DELTA_TOKEN`."""

import asyncio
import sys
from pathlib import Path

from common import Setup
from delta_agents.server import serve
from peers.delta_memory import make_engine


async def main(store: str) -> None:
    async with make_engine(Setup(Path()), store) as delta:
        await serve(delta, port=0)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
