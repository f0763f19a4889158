"""The tests' provider, which supports all three wire formats and streams. Prints its port.

It is slower than `fake_provider.py`, so only its clients' CPU time is worth measuring.
"""

import threading
from urllib.parse import urlsplit

from common import CHUNK, parse_goal
from support.provider import ParsedRequest, Provider, call


def build_reply(request: ParsedRequest) -> object:
    goal, n = parse_goal(request.goal), len(request.results)
    if not goal.steps:
        return CHUNK * goal.output_tokens
    return call("work", n=n) if n < goal.steps else "done"


if __name__ == "__main__":
    with Provider(build_reply) as provider:
        print(urlsplit(provider.url).port, flush=True)
        threading.Event().wait()
