"""A relay between an engine and the test's PostgreSQL server, which can lose what it carries."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, store_url):
        self.cuts = {}
        """The next request that holds these bytes loses its `"request"` or its `"answer"`."""
        self._target = urlsplit(store_url)
        self._flowing = asyncio.Event()
        self._flowing.set()
        self.stall, self.resume = self._flowing.clear, self._flowing.set

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay_connection, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target._replace(netloc=f"postgres@127.0.0.1:{port}").geturl()
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _relay_connection(self, client_in, client_out):
        target = self._target
        server_in, server_out = await asyncio.open_connection(target.hostname, target.port)
        lost = None

        async def forward_requests():
            nonlocal lost
            while data := await client_in.read(1 << 16):
                await self._flowing.wait()
                if mark := next((each for each in self.cuts if each in data), None):
                    lost = self.cuts.pop(mark)
                if lost == "request":
                    return
                server_out.write(data)

        async def forward_responses():
            while (data := await server_in.read(1 << 16)) and not lost:
                await self._flowing.wait()
                client_out.write(data)

        pumps = [asyncio.create_task(each()) for each in (forward_requests, forward_responses)]
        with suppress(asyncio.CancelledError):  # The test ended first.
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for each in pumps:
            each.cancel()
        client_out.close()
        server_out.close()
        await asyncio.gather(*pumps, return_exceptions=True)
