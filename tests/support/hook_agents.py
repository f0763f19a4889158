"""What the tests of hooks, guardrails and validators share."""

import os
import re
from signal import SIGKILL

from delta_agents import Agent, Delta, Guardrail, Hooks, action
from delta_agents.testing import ScriptedModel, call

CARD = "4111 1111 1111 1111"


def redact_cards(ctx, text):
    return re.sub(r"\d{4}( \d{4}){3}", "[card]", text)


def echo_last_message(request):
    return request.messages[-1].text


def make_model(*replies, **options):
    """A model whose replies are scripted values, or functions of the request."""
    remaining = iter(replies)

    def build_reply(request):
        reply = next(remaining)
        return reply(request) if callable(reply) else reply

    return ScriptedModel(build_reply, **options)


async def list_events(delta: Delta, kind=None):
    return [each async for each in delta.events(follow=False) if kind in (None, each.kind)]


def make_logging_agent(log_path, fatal_point):
    """Its callbacks append to `log_path`. The process dies in a request of `fatal_point`."""

    def append_line(line):
        with log_path.open("a") as log:
            print(line, file=log)

    def make_callback(point, compute_value):
        def run_callback(ctx, value):
            append_line(point)
            if point == fatal_point:
                ctx.ask_model("?", model=ScriptedModel(lambda _: os.kill(os.getpid(), SIGKILL)))
            return compute_value(ctx, value)

        return run_callback

    @action
    def pay(amount: int) -> str:
        append_line(f"pay {amount}")
        return CARD

    hooks = Hooks(
        before_task=make_callback("before_task", lambda ctx, goal: goal + "!"),
        before_call=make_callback(
            "before_call", lambda ctx, each: each.replace(arguments={"amount": 2})
        ),
        after_task=make_callback("after_task", lambda ctx, end: None),
    )
    guardrail = Guardrail(on_result=make_callback("on_result", redact_cards))
    model = ScriptedModel(
        lambda request: "Done." if request.messages[1:] else call("pay", amount=1)
    )
    return Agent("a", actions=[pay], hooks=[hooks], guardrails=[guardrail], model=model)
