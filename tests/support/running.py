"""Waiting without fixed sleeps, and engines in other processes."""

import asyncio
import inspect
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path


async def wait_until(condition):
    """Poll a plain or async function until it returns something true, and return that."""
    async with asyncio.timeout(90):  # Only ends a hung test.
        while True:
            found = condition()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await asyncio.sleep(0.01)


@contextmanager
def start_python_process(source, *arguments, **environment):
    """Run Python source with `sys.argv[1:]` as given. It is killed on the way out."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            yield child
        finally:
            child.kill()
