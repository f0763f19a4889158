"""Running an agent's guardrails on a caller's text that is not a goal, before it is stored."""

from collections.abc import Sequence
from typing import Any

from delta_agents.engine import submission
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.cost import UNSET, Budget
from delta_agents.runtime.calls.pipeline import TextGuard, TextRefusedError
from delta_agents.runtime.operations.messaging import decode_mail_text, encode_mail_text

_POINTS_BY_ROLE = {"user": "on_goal", "assistant": "on_output", "tool": "on_result"}


class CallerTextGuard:
    """A guardrail's model requests have the budget that a goal of `agent` has by default."""

    def __init__(self, runtime: Runtime, default: Budget | None, key: str, agent: str) -> None:
        self._runtime, self._default, self._key, self._agent = runtime, default, key, agent

    async def guard_mail(self, payload: str) -> tuple[str, str | None]:
        """Return the payload to store, and the marker of the guardrails that it has passed."""
        if (guard := self._runtime.worker.find_goal_guard(self._agent)) is None:
            return payload, None
        texts = [("on_goal", decode_mail_text(payload))]
        [text] = await self._guard_texts(guard, texts, "the message was not sent")
        return encode_mail_text(payload, text), guard.mail_marker

    async def guard_history(self, turns: list[list[dict[str, Any]]]) -> None:
        """Rewrite the text of each message of `turns`, which `parse_turns` returned."""
        worker = self._runtime.worker
        worker.require_guardrail_code(self._runtime.directory.get_profile(self._agent))
        if not ((pipeline := worker.pipelines.get(self._agent)) and pipeline.guard):
            return
        fields: list[tuple[str, dict[str, Any], str]] = []
        for message in (message for turn in turns for message in turn):
            point, content = _POINTS_BY_ROLE[message["role"]], message["content"]
            owner, name = (message, "content") if isinstance(content, str) else (content[0], "text")
            if owner[name].strip():
                fields.append((point, owner, name))
        texts = [(point, owner[name]) for point, owner, name in fields]
        guarded = await self._guard_texts(pipeline.guard, texts, "the history was not set")
        for (_, owner, name), text in zip(fields, guarded, strict=True):
            owner[name] = text

    async def _guard_texts(
        self, guard: TextGuard[Any], texts: Sequence[tuple[str, str]], consequence: str
    ) -> list[str]:
        profile = self._runtime.directory.get_profile(self._agent)
        budget = UNSET.over(profile.own_budget).over(self._default)
        spec = submission.build_task_spec(self._runtime, profile, "-", {}, budget)
        try:
            return await guard.guard_from_caller(self._key, spec, texts)
        except TextRefusedError as error:
            raise InvalidArgumentError(f"{consequence}. {error.reason}") from None
