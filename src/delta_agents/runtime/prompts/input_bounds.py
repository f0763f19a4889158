"""Bounding the input that a request repeats, from its bytes and from reported usage."""

from functools import partial

from delta_agents.models.base import Model
from delta_agents.runtime.journal.context_view import ContextView, KnownPrefix
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.store.billing import input_usage
from delta_agents.store.billing.input_usage import UNRELIABLE
from delta_agents.text import compute_digest

# A count that every key shares includes one key's first message. That message must be short, and
# the count is rounded up, so that it reveals almost nothing about the message.
_SHARED_MESSAGE_TOKENS = 2048
_SHARED_COUNT_STEP = 128


class SentInput:
    """The instructions, the tools and the messages that are already in the view."""

    __slots__ = ("_model", "_step", "_view", "bound_tokens", "known", "shape")

    def __init__(
        self, step: StepContext, view: ContextView, model: Model, model_index: int
    ) -> None:
        self._step, self._view, self._model = step, view, model
        self.shape = view.get_shape(step.tools.shape)
        self.known = known = view.find_known_prefix(model_index, self.shape)
        if known is None:
            known = KnownPrefix(0, self.get_preamble_bound(), False)
        start = known.message_count
        self.bound_tokens = known.input_tokens + view.get_bound_tokens(start)
        if view.media:
            self.bound_tokens += self._get_media_tokens(start)

    def get_preamble_bound(self) -> int:
        preamble = self._step.tools.get_preamble(self._model)
        if not self._step.tools.is_shared:
            return preamble.bound_tokens
        unit_of_work = self._step.unit_of_work
        if preamble.reported_tokens is None and preamble.looked_up_at != unit_of_work.now:
            preamble.reported_tokens = input_usage.find_prefix_tokens(
                unit_of_work.tx, preamble.digest
            )
            preamble.looked_up_at = unit_of_work.now
        if preamble.reported_tokens in (None, UNRELIABLE):
            return preamble.bound_tokens
        return min(preamble.reported_tokens or 0, preamble.bound_tokens)

    def estimate_preamble(self) -> int:
        preamble = self._step.tools.get_preamble(self._model)
        return min(self.get_preamble_bound(), preamble.estimated_tokens)

    def estimate_unmeasured(self) -> int:
        """The estimate if no usage had been reported for any of the messages."""
        view = self._view
        return self.estimate_preamble() + view.get_estimated_tokens() + self._get_media_tokens(0)

    def estimate_tokens(self) -> int:
        tokens = self.estimate_unmeasured()
        if known := self.known:
            start = known.message_count
            added = self._view.get_estimated_tokens(start) + self._get_media_tokens(start)
            # Reported usage takes precedence, even if it exceeds the estimate.
            tokens = (
                known.input_tokens + added
                if known.reported
                else min(tokens, known.input_tokens + added)
            )
        return tokens

    def _get_media_tokens(self, start: int) -> int:
        return sum(self._model.media_tokens(m) for index, m in self._view.media if index >= start)


def allows_estimates(step: StepContext, model: Model) -> bool:
    return model.estimates_tokens and not input_usage.is_underestimated(
        step.unit_of_work.tx, _get_model_digest(model)
    )


def learn_from_usage(step: StepContext, view: ContextView, model: Model, input_tokens: int) -> None:
    """Record the reply's usage as an observation of the model and of its prefix."""
    request, unit_of_work = step.projection.request, step.unit_of_work
    preamble = step.tools.get_preamble(model)
    if input_tokens > request.input_bound and request.is_estimated:
        input_usage.mark_underestimated(unit_of_work.tx, _get_model_digest(model))
    known, message_tokens = preamble.reported_tokens, view.get_bound_tokens()
    if known == UNRELIABLE or view.media or not step.tools.is_shared:
        return
    if known is not None and input_tokens > known + message_tokens:
        tokens = UNRELIABLE
    elif message_tokens <= _SHARED_MESSAGE_TOKENS:
        tokens = (input_tokens // _SHARED_COUNT_STEP + 1) * _SHARED_COUNT_STEP
    else:
        return
    if known is None or tokens < known:
        input_usage.save_prefix_tokens(unit_of_work.tx, preamble.digest, tokens, unit_of_work.now)
        unit_of_work.after_commit(partial(setattr, preamble, "reported_tokens", tokens))


def _get_model_digest(model: Model) -> str:
    return compute_digest(model.name, model.origin)
