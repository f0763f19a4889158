"""A model that does anything at random, behind a provider that fails and keeps its own bill."""

import asyncio
import json
import re
from collections.abc import Sequence
from itertools import takewhile

from delta_agents import Price
from delta_agents.models.base import ModelError
from delta_agents.models.messages import Reply, Request, ToolCall, Usage
from delta_agents.testing import ScriptedModel, call
from proving.environment import KEY_MARKER, MAIL_MARKER, Environment, Observation
from proving.team import NON_IDEMPOTENT

_PRICE = Price(input=1, output=4)
_MESSAGE_ID = re.compile(r"msg_\w+")
_RESULT_REF = re.compile(r'ref="([^"]+)"')
_WEIGHTS = {
    "delegate": 4,
    "pay": 3,
    "wire": 2,
    "hand_off": 3,
    "ship": 2,
    "send_message": 2,
    "ask_user": 6,
}
_REFUSALS = ("overloaded",) * 6 + ("transient",) * 6 + ("context", "permanent")


def _find_defect(request: Request) -> str | None:
    """What a provider would refuse the request for."""
    call_ids, unanswered = set(), []
    for message in request.messages:
        if message.call:
            if message.call.id not in unanswered:
                return "a result without its call"
            unanswered.remove(message.call.id)
        elif unanswered:
            return "a call without its result"
        for each in message.calls:
            if each.id in call_ids:
                return "a repeated call id"
            call_ids.add(each.id)
            unanswered.append(each.id)
    return "a call without its result" if unanswered else None


def _list_shown_refs(request: Request) -> tuple[str, ...] | None:
    if not request.tools or any("[Earlier messages" in each.text for each in request.messages):
        return None
    calls = (each for message in request.messages for each in message.calls)
    return tuple(str(json.loads(each.arguments).get("ref")) for each in calls)


class RandomModel(ScriptedModel):
    def __init__(self, outside: Environment, teammates: Sequence[str], **options) -> None:
        super().__init__(
            self._choose_reply, price=_PRICE, max_output_tokens=600, keep_requests=0, **options
        )
        self._environment = outside
        self._teammates = teammates

    async def request(self, request: Request) -> Reply:
        environment = self._environment
        if defect := _find_defect(request):
            environment.record_observation(Observation("fault", "", f"a request has {defect}"))
        fault = environment.roll_chance(environment.provider_faults) and environment.random.choice(
            ("refused", "refused", "dropped", "no usage", "slow")
        )
        if fault == "refused":
            await asyncio.sleep(environment.draw_delay() / 4)
            raise ModelError("refused", fault=environment.random.choice(_REFUSALS), billed=False)
        reply = await super().request(request)
        if overran := environment.roll_chance(environment.overruns):
            reply.usage = Usage(
                reply.usage.input_tokens, environment.random.choice((3_000, 60_000))
            )
        self._record_bill(request, reply.usage, overran)
        await asyncio.sleep(
            environment.draw_delay() + (3 * environment.delay_scale if fault == "slow" else 0)
        )
        if fault == "dropped":
            raise ModelError("the connection was dropped")
        if fault == "no usage":
            reply.usage = None
        return reply

    def _record_bill(self, request: Request, usage: Usage, overran: bool) -> None:
        text = " ".join(message.text for message in request.messages)
        observation = Observation(
            "request",
            self._get_task_id(request),
            self.name,
            tokens=usage.input_tokens + usage.output_tokens,
            money=str(_PRICE.cost(usage)),
            overran=overran,
            key_markers=tuple(sorted(set(KEY_MARKER.findall(text)))),
            mail_markers=tuple(sorted(set(MAIL_MARKER.findall(text)))[:50]),
            shown_refs=_list_shown_refs(request),
        )
        self._environment.record_observation(observation)

    def _get_task_id(self, request: Request) -> str:
        return asyncio.current_task().get_name()  # The engine names a coroutine after its task.

    def _choose_reply(self, request: Request) -> Reply:
        rng = self._environment.random
        found = KEY_MARKER.search(" ".join(message.text for message in request.messages))
        mark = found[0] if found else ""
        replies = (each for each in reversed(request.messages) if each.role == "assistant")
        turns = len(list(takewhile(lambda message: message.calls, replies)))
        if (repeat := self._repeat_failed_payment(request)) and rng.random() < 0.7:
            return Reply("", [repeat])
        if rng.random() < 0.1 + 0.25 * turns:
            text = rng.choices((f"{mark} done", "", "words " * 900), (30, 1, 1))[0]
            return Reply(text, stop="refusal" if rng.random() < 0.02 else "end")
        names = [tool.name for tool in request.tools]
        picks = rng.choices(
            [*names, "wrong"],
            [*(_WEIGHTS.get(name, 1) for name in names), 1],
            k=rng.choice((1, 1, 1, 2, 2, 4)),
        )
        return Reply(
            "", [each for name in picks for each in self._create_calls(name, mark, request)]
        )

    def _repeat_failed_payment(self, request: Request) -> ToolCall | None:
        """Pays the same `ref` again, unless it was told that the payment happened.

        It uses any amount, except after a deferred repeat: the engine must refuse an identical
        call while that is pending, but another amount would be a second payment by design.
        """
        later_refs, deferred_amounts = set(), {}
        for message in reversed(request.messages):
            if message.text.startswith("goal-"):
                break
            if not message.call or message.call.name not in NON_IDEMPOTENT:
                continue
            arguments = json.loads(message.call.arguments)
            ref = arguments.get("ref")
            if message.text.startswith("Error") and ref not in later_refs:
                confirmation = re.compile(f"{ref}.* (did happen|was approved and)")
                if not any(confirmation.search(each.text) for each in request.messages):
                    amount = self._environment.random.choice((5, 10))
                    return call(
                        message.call.name, ref=ref, amount=deferred_amounts.get(ref, amount)
                    )
            if message.text.startswith("Not run yet"):
                deferred_amounts.setdefault(ref, arguments["amount"])
            if not message.text.startswith(("Not run", "Refused")):
                later_refs.add(ref)
        return None

    def _create_calls(self, name: str, mark: str, request: Request) -> list[ToolCall]:
        rng = self._environment.random
        ref, teammate = f"r{rng.getrandbits(48):x}", rng.choice(self._teammates)
        amount = rng.choice((5, 10, 20, 90))
        match name:
            case "pay" | "wire":
                return [call(name, ref=ref, amount=amount)] * (2 if rng.random() < 0.1 else 1)
            case "settle":
                return [call(name, input={"ref": ref, "amount": amount})]
            case "look":
                return [call(name, ref=ref)]
            case "ship":
                return [call("look", ref=ref)] * (rng.random() < 0.8) + [call(name, ref=ref)]
            case "forward":
                planted = [call("look", ref=ref), call(name, ref=ref)]
                return planted if rng.random() < 0.5 else [call(name, ref=mark)]
            case "hand_off":
                schema = next(tool.parameters for tool in request.tools if tool.name == name)
                return [call(name, agent=rng.choice(schema["properties"]["agent"]["enum"]))]
            case "consult":
                return [call(name, ref=ref, agent=teammate)]
            case "delegate":
                budget = rng.choice((None, None, None, {"tokens": 6000}, {"duration_ms": 300}))
                allow = rng.choice((None, None, None, [], ["look"], ["pay", "wire"]))
                goal = f"{mark} help with {ref}"
                return [call(name, agent=teammate, goal=goal, budget=budget, allow=allow)]
            case "send_message":
                return [call(name, to=teammate, payload=f"{mark} letter-{ref}")]
            case "unsend_message":
                seen = _MESSAGE_ID.findall(" ".join(each.text for each in request.messages))
                return [call(name, message_id=rng.choice(seen or ["msg_0"]))]
            case "remember":
                return [call(name, text=f"{mark} note {ref}")]
            case "ask_user":
                return [call(name, question=f"{mark} which {ref}?")]
            case "recall":
                return [call(name, query="note")]
            case "read_result":
                refs = _RESULT_REF.findall(" ".join(each.text for each in request.messages))
                return [call(name, ref=rng.choice([*refs, "0"]), offset=100)]
        # Malformed, unknown, or not on offer and so out of scope.
        wrong = (ToolCall("pay", '{"ref": '), call("nothing"), call("wire", ref=ref, amount=5))
        return [rng.choice(wrong)]
