"""Fitting the next request into the context window and the budget."""

from bisect import bisect_left

from delta_agents import limits
from delta_agents.governance.amount import Amount
from delta_agents.governance.sizing import (
    MIN_OUTPUT,
    PREFERRED_OUTPUT,
    UNLIMITED,
    AvailableBudget,
    Rates,
    compute_fair_shares,
    compute_worst_case,
)
from delta_agents.models.base import Model
from delta_agents.models.bounds import PER_MESSAGE
from delta_agents.models.messages import Message, Request
from delta_agents.runtime.journal import entries, model_text
from delta_agents.runtime.journal.turn_log import LoggedMessage
from delta_agents.runtime.prompts import notice_builder
from delta_agents.runtime.prompts.compaction import NOTICE_TOKENS
from delta_agents.runtime.prompts.context_access import get_view
from delta_agents.runtime.prompts.input_bounds import SentInput, allows_estimates
from delta_agents.runtime.prompts.request_records import record_prompt
from delta_agents.runtime.transaction.step import StepContext

MIN_RESULT_TOKENS = model_text.REFERENCE_BOUND + 80
_BYTES_PER_TOKEN = 3
"""An estimate, used only to decide when to send the low-budget warning."""
_MAX_BYTES_PER_TOKEN = 8
"""Text whose byte bound is this multiple of the available tokens cannot fit, so is not counted."""


def get_rates(model: Model, input_tokens: int) -> Rates | None:
    pricing = model.pricing()
    return Rates(pricing.currency, *pricing.dearest_rates(input_tokens)) if pricing else None


class RequestBuilder:
    """A request being sized. Nothing is recorded until the result of `build_entry` is.

    The budget is held for an upper bound: from reported usage and bytes, else from the host's
    counter, else an estimate. The window needs no bound, since a request that overflows it is
    refused at no cost, so it is compared with the request's expected token count.
    """

    def __init__(self, step: StepContext, model: Model) -> None:
        projection, log = step.projection, step.projection.log
        self.step, self.model = step, model
        self.view = view = get_view(step)
        self.cut_lengths: dict[str | None, int] | None = None
        self.floor = min(MIN_OUTPUT, model.max_output_tokens)
        self.notice = notice_builder.NoticeBuilder()
        if projection.correction:
            self.notice.add_paragraph(projection.correction)
        elif log.has_only_goal and len(view.turns) > 1 and view.turns[-2].warned_of_budget:
            self.notice.add_paragraph(model_text.FRESH_BUDGET)
        self.model_index = step.agent.models.index(model)
        self.sent = SentInput(step, view, model, self.model_index)

        self.results = projection.get_turn_results()
        self.estimated = False
        self.counted_tokens: int | None = None
        self.sent_tokens = self.sent.bound_tokens
        self.result_tokens = sum([self.get_size(logged) for logged in self.results])
        self._byte_bound = bound = self.bound

        window = model.context_window or UNLIMITED
        self.window_tokens = window - max(self.floor, min(model.max_output_tokens, window // 8))
        """The maximum input tokens that leave enough of the context window for a reply."""
        self.target_tokens = (
            step.agent.agent.context_target_tokens
            or step.unit_of_work.services.settings.context_target_tokens
        )
        # Rates may rise with the input size, so they are read at the maximum possible size.
        max_tokens = bound + notice_builder.MAX_BOUND
        self.rates = get_rates(
            model, min(max_tokens, window, step.task.ledger.budget.tokens or max_tokens)
        )
        self.available_budget = AvailableBudget(step.task.ledger, self.rates)
        self.affordable = self.available_budget.get_max_input_tokens(self.floor)

    @property
    def bound(self) -> int:
        return self.sent_tokens + self.result_tokens + self.notice.bound

    def get_size(self, logged: LoggedMessage) -> int:
        """Return a message's contribution to the input bound."""
        tokens = logged.estimated_tokens if self.estimated else logged.bound_tokens
        return tokens + self._get_media_tokens(logged) if logged.message.media else tokens

    def estimate_size(self, logged: LoggedMessage) -> int:
        return logged.estimated_tokens + self._get_media_tokens(logged)

    def compute_worst_case(self, cap: int) -> Amount:
        return compute_worst_case(self.bound, cap, self.rates)

    def may_need_fitting(self) -> bool:
        """False if this request fits whole, and the budget covers two with the longest reply."""
        projection, bound = self.step.projection, self.bound
        return (
            projection.is_starting
            or projection.overflowed
            or projection.summarize_from is not None
            or bound > self.window_tokens
            or bound > self.target_tokens
            or 2 * bound
            > self.available_budget.get_max_input_tokens(2 * self.model.max_output_tokens)
        )

    def is_worth_counting(self) -> bool:
        """Whether the byte bound reduces the cap, a result or the history, and a count may not."""
        bound, output = self.bound, self.model.max_output_tokens
        available_tokens = min(self.affordable, self.window_tokens)
        is_limited = (
            bound > self.window_tokens
            or self.available_budget.choose_output_cap(bound, output) < output
        )
        return (
            is_limited
            and available_tokens > 0
            and self.result_tokens < _MAX_BYTES_PER_TOKEN * available_tokens
        )

    def build_preview(self) -> Request:
        """Build the request with untruncated results, for the provider's token counter."""
        added = [logged.message for logged in self.results]
        added += [Message("user", text) for text in ["\n\n".join(self.notice.parts)] if text]
        request = self.build_request(self.floor)
        request.messages = self.view.preview_messages(added)
        return request

    def apply_count(self, tokens: int) -> None:
        self.counted_tokens = tokens
        fits = tokens <= min(self.affordable, self.window_tokens)
        # The count of the full request also bounds its prefix, in case results must be truncated.
        sent_tokens = tokens - self.result_tokens - self.notice.bound if fits else tokens
        self.sent_tokens = min(self.sent_tokens, sent_tokens)

    def estimate_if_needed(self) -> None:
        """Use an estimate if the bound leaves too few tokens for a reply of typical length."""
        cut = self.step.projection.truncated_reply
        output = min(max(PREFERRED_OUTPUT, 2 * cut[0] if cut else 0), self.model.max_output_tokens)
        call_count = 2 if self._may_be_rejected() else 1
        if (
            self.counted_tokens is None
            and call_count * self.bound
            > self.available_budget.get_max_input_tokens(call_count * output)
            and allows_estimates(self.step, self.model)
        ):
            self.estimated = True
            self.sent_tokens = min(self.sent_tokens, self.sent.estimate_tokens())
            self.result_tokens = sum(map(self.get_size, self.results))

    def get_token_ratio(self) -> float:
        """Return actual tokens per estimated token, from the most reliable measurement."""
        sent, unmeasured = self.sent, self.sent.estimate_unmeasured()
        if self.counted_tokens is not None:
            return self.counted_tokens / (unmeasured + sum(map(self.estimate_size, self.results)))
        if sent.known and sent.known.reported:
            return sent.estimate_tokens() / unmeasured
        return self.view.compaction.token_ratio

    def get_expected_tokens(self) -> tuple[int, int]:
        """Estimate the total tokens of the view and the new results."""
        has_room = self.bound + self.model.max_output_tokens <= (self.model.context_window or 0)
        if has_room and self.bound <= self.target_tokens:
            return self.bound - self.result_tokens, self.result_tokens
        ratio, results = self.get_token_ratio(), sum(map(self.estimate_size, self.results))
        sent = round(self.sent.estimate_unmeasured() * ratio) + self.notice.bound
        return sent, results if self.counted_tokens is None else round(results * ratio)

    def estimate_without_history(self) -> int:
        """The estimated input tokens of this request if every earlier turn were removed."""
        view = self.view
        own_start = bisect_left(view.positions, (view.turns[-1].ordinal, 0))
        own_messages = [*view.shown[own_start:], *self.results]
        return self.sent.estimate_preamble() + sum(map(self.estimate_size, own_messages))

    def truncate_results(self) -> None:
        """Truncate the results that exceed the context window or the budget."""
        allowance = UNLIMITED
        if self.bound > self.affordable:
            # Half is reserved, so that the model can page through the rest and still answer.
            allowance = (self.affordable - self.sent_tokens - self.notice.bound) // 2
        if self.bound > self.window_tokens:
            sent, added = self.get_expected_tokens()
            if sent + added > self.window_tokens:
                available_tokens = min(self.window_tokens - sent, self.window_tokens // 2)
                allowance = min(allowance, available_tokens * self.result_tokens // max(added, 1))
        if allowance >= self.result_tokens:
            return
        sizes, cuts, results = list(map(self.get_size, self.results)), {}, list(self.results)
        for index, share in enumerate(compute_fair_shares(sizes, allowance)):
            logged = results[index]
            share = max(share, MIN_RESULT_TOKENS + self._get_media_tokens(logged))
            if sizes[index] > share:
                cuts[logged.ref], results[index] = self._cut_result(logged, share)
        if cuts:
            self.cut_lengths, self.results, self.counted_tokens = cuts, results, None
            self.result_tokens = sum(map(self.get_size, results))

    def add_notices(self) -> None:
        step, notice = self.step, self.notice
        has_peers = step.unit_of_work.directory.get_peers(step.task.agent)
        available_tokens = min(
            self.affordable - self.sent_tokens - self.result_tokens, notice_builder.MAX_BOUND
        )
        if self.model.context_window and (has_peers or step.task.merging or step.task.has_mail):
            available_tokens = min(
                available_tokens, max(self.window_tokens - sum(self.get_expected_tokens()), 0)
            )
        if step.task.merging:
            notice_builder.add_merged_goals(step, notice, available_tokens)
        if has_peers:
            notice_builder.add_roster_changes(step, notice, available_tokens * 2 // 3)
        if step.task.has_mail:
            notice_builder.add_mail(step, notice, available_tokens)
        if (
            not step.projection.low_budget_axis
            and self._is_last_turn()
            and notice.add_paragraph(model_text.LOW_BUDGET_WARNING, available_tokens)
        ):
            by_tokens = AvailableBudget(step.task.ledger, None).get_max_input_tokens(self.floor)
            notice.low_budget_axis = "money" if self.affordable < by_tokens else "tokens"

    def choose_output_cap(self) -> int:
        max_tokens, window, bound = (
            self.model.max_output_tokens,
            self.model.context_window,
            self.bound,
        )
        if window and bound + max_tokens > window:
            expected = min(sum(self.get_expected_tokens()) * 11 // 10, bound)
            max_tokens = min(max_tokens, max(window - expected, window - self.window_tokens))
        if self.step.projection.truncated_reply:
            return min(max_tokens, self.available_budget.get_max_output_tokens(bound))
        if self._may_be_rejected():
            max_tokens = min(
                max_tokens, self.available_budget.divide_output_tokens(bound, limits.INVALID_TURNS)
            )
        return self.available_budget.choose_output_cap(bound, max_tokens)

    def build_entry(self, cap: int, held_money: dict[str, str] | None) -> entries.ModelCall:
        """Return the journal entry of this request with an output limit of `cap` tokens."""
        log, notice, previous = self.step.projection.log, self.notice, self.view.previous_ordinal
        projection, prompt, layout = (
            self.step.projection,
            self.step.tools.prompt,
            self.view.get_layout(),
        )
        return entries.ModelCall(
            model=self.model.name,
            model_index=self.model_index,
            shape=None if log.shape == self.sent.shape else self.sent.shape,
            prompt=None
            if projection.prompt_digest == prompt.digest
            else record_prompt(self.step, prompt),
            layout=None if projection.layout == layout else layout,
            previous_turn=None
            if log.previous_ordinal == previous
            else entries.PreviousTurn(ordinal=previous),
            is_estimated=self.estimated,
            cut_lengths=self.cut_lengths,
            input_bound=self.bound,
            output_cap=cap,
            held_money=held_money,
            has_merged_goals=notice.has_merged_goals,
            roster=notice.roster or None,
            mail_texts=notice.mail_texts,
            low_budget_axis=notice.low_budget_axis,
            notice="\n\n".join(notice.parts) if notice.parts else None,
            read_message_ids=[message.id for message in notice.messages],
        )

    def build_request(self, cap: int) -> Request:
        tools = self.step.tools
        self.view.sync_messages()
        return Request(
            tools.instructions,
            self.view.get_transcript(),
            tools.specs,
            cap,
            self.step.task.agent,
        )

    def _may_be_rejected(self) -> bool:
        """Whether an invalid call would cost the whole hold, and its correction need another."""
        return self.model.rejects_invalid_calls and bool(self.step.tools.specs)

    def _get_media_tokens(self, logged: LoggedMessage) -> int:
        return sum(map(self.model.media_tokens, logged.message.media))

    def _cut_result(self, logged: LoggedMessage, share: int) -> tuple[int, LoggedMessage]:
        """Return the truncation length that fits `logged` in `share` tokens, and the result."""
        length = (
            len(logged.message.text) * (share - model_text.REFERENCE_BOUND) // self.get_size(logged)
        )
        while True:
            cut = self.view.cut_result(self.step.projection.log, logged, length)
            if (size := self.get_size(cut)) <= share or not length:
                return length, cut
            length = length * share // size * 9 // 10

    def _is_last_turn(self) -> bool:
        projection = self.step.projection
        if self.affordable > 3 * self.bound + 2000 or not projection.steps:
            return False
        known = projection.last_usage if self.sent.known else 0
        unreported = self.bound if self.cut_lengths else self._byte_bound
        growth = max(unreported - known, 0) // _BYTES_PER_TOKEN + projection.last_output
        if len(self.view.turns) > 1:  # Compaction removes earlier turns before the task fails.
            known = min(known, self.estimate_without_history() + NOTICE_TOKENS)
        # This turn, and one more with enough tokens for the warning.
        return (
            self.affordable
            < known + 2 * growth + self.bound + len(model_text.LOW_BUDGET_WARNING) + PER_MESSAGE
        )
