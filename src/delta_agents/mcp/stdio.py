"""Serving on this process's standard streams, which stay redirected afterwards."""

import asyncio
import os
import threading
from contextlib import suppress
from typing import IO, Any

from mcp.server.mcpserver import MCPServer

_ATOMIC_WRITE = 4096


async def serve_stdio(server: MCPServer[Any]) -> None:
    """The SDK stops only at the end of its input, so it reads a pipe that cancelling can close."""
    wire, (sdks_end, our_end) = os.dup(0), os.pipe()
    os.dup2(sdks_end, 0)
    os.close(sdks_end)
    pipe = os.fdopen(our_end, "wb", buffering=0)
    threading.Thread(target=_relay_input, args=(wire, pipe), daemon=True).start()
    serving = asyncio.create_task(server.run_stdio_async())
    try:
        await asyncio.shield(serving)
    finally:
        pipe.close()
        await asyncio.wait([serving])
        os.dup2(2, 1)  # Actions may still print, while the engine lets them settle.


def _relay_input(wire: int, pipe: IO[bytes]) -> None:
    with suppress(OSError, ValueError), pipe:
        while chunk := os.read(wire, _ATOMIC_WRITE):
            pipe.write(chunk)
