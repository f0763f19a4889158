"""The demo in the terminal. Every figure and outcome that it shows comes from the engine."""

import asyncio
from dataclasses import dataclass

from rich.console import Console, RenderableType
from rich.rule import Rule
from rich.text import Text

from delta_agents import Budget, Delta, Result, Status
from delta_agents.cli.approval_prompt import can_prompt, prompt_for_approval
from delta_agents.cli.commands.demo.team import APPROVAL_ABOVE
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.live_view import render_progress, watch_goal
from delta_agents.cli.rendering.formats import format_count, format_short_id
from delta_agents.cli.rendering.output import format_one_line, format_value
from delta_agents.cli.rendering.views import (
    render_decision_panel,
    render_mail_table,
    render_roster_table,
    render_spend_table,
)

REFUND = "My espresso machine arrived damaged. Please refund order ORD-42."
PARCEL = "Where is my other order, ORD-57?"
NOTE = "The customer sent photos of the damage."
CONVERSATION = ("Where is ORD-57?", "And ORD-78?", "Which order did I ask about first?")
RESEARCH = "Read every review of the espresso machine, then sum them up."


@dataclass(frozen=True, slots=True)
class TerminalDemo:
    delta: Delta
    screen: Console
    support_budget: Budget
    research_budget: Budget
    pause_seconds: float
    """The pause that lets a person read a step."""

    async def run_scenarios(self) -> ExitCode:
        await self._print_heading("1. A refund that needs approval")
        self._print_renderable(
            "Triage cannot refund, so it delegates to billing and funds it from its own budget. "
            f"A refund above {APPROVAL_ABOVE} USD waits for a person."
        )
        sent = await self.delta.submit(REFUND, agent="triage", budget=self.support_budget)
        refund = await self._watch_goal(sent)
        if refund.code in ("model_error", "model_unusable"):
            return ExitCode.FAILED

        await self._print_heading("2. Meanwhile: a queued goal, mail and the roster")
        second = await self.delta.submit(PARCEL, agent="triage", budget=self.support_budget)
        if second.message_id:
            self._print_renderable(
                f"The customer asks again. Triage is busy, so the new goal is queued as "
                f"{format_short_id(second.message_id)}, with a budget of its own."
            )
        self._print_renderable(render_roster_table(await self.delta.roster(team="support")))
        await self.delta.message(NOTE, sender="triage", to="billing")
        self._print_renderable("Mail never interrupts: billing reads this on its next turn.")
        self._print_renderable(render_mail_table(await self.delta.inbox("billing")))

        await self._print_heading("3. A person decides")
        if not refund.pending_approvals:
            self._print_renderable("This model asked for nothing that needs approval.")
        while refund.pending_approvals:
            await self._decide_approval(refund)
            refund = await self._watch_goal(sent)
        self._print_renderable("The sender's outbox shows whether its mail was read.")
        self._print_renderable(render_mail_table(await self.delta.outbox("triage")))
        await asyncio.sleep(self.pause_seconds)
        self._print_renderable("The second goal runs once triage is free.")
        while (second_result := await self._watch_goal(second)).pending_approvals:
            await self._decide_approval(second_result)

        await self._print_heading("4. A conversation")
        await self._hold_conversation()
        await self._print_heading("5. A runaway agent meets its budget")
        await self._run_runaway_agent()
        await self._print_heading("The bill")
        self._print_renderable(render_spend_table("agent", await self.delta.spend("agent")))
        return ExitCode.OK

    async def _decide_approval(self, blocked: Result) -> None:
        approval = blocked.pending_approvals[0]
        if not can_prompt(self.screen):
            self.screen.print(render_decision_panel(approval))
            self.screen.print("There is no terminal to ask, so the demo approves it.")
            await self.delta.approve(approval.id, by="demo")
        elif not await prompt_for_approval(self.delta, approval, self.screen):
            self.screen.print("A real task would wait for days. To go on, the demo rejects it.")
            await self.delta.reject(approval.id, reason="Nobody decided.", by="demo")
        self.screen.print()

    async def _hold_conversation(self) -> None:
        self._print_renderable(
            "With history=True, an agent sees a key's earlier turns, with their calls and results. "
            "Each turn has its own budget."
        )
        for message in CONVERSATION:
            self.screen.print(Text.assemble(("Customer:  ", "bold cyan"), message))
            result = await self.delta.send(
                message, agent="concierge", key="customer-7", budget=self.support_budget
            )
            answer = (
                format_value(result.output) if result.status is Status.COMPLETED else result.reason
            )
            self._print_renderable(
                Text.assemble(("Concierge: ", "bold green"), format_one_line(answer or ""))
            )

    async def _run_runaway_agent(self) -> None:
        self._print_renderable(
            "The reviews never end. Before each model call the engine holds its worst case, and a "
            "call that does not fit never starts."
        )
        result = await self._watch_goal(
            await self.delta.submit(RESEARCH, agent="researcher", budget=self.research_budget)
        )
        calls = len((await self.delta.inspect(result.task_id)).turns)
        ending = "Stopped" if result.status is Status.FAILED else "It ended by itself"
        self.screen.print(
            f"{ending} after {format_count(calls, 'model call')}, with {result.spent.tokens:,} of "
            f"{self.research_budget.tokens:,} tokens spent.\n",
            style="bold",
        )

    async def _watch_goal(self, sent: Result) -> Result:
        result = await watch_goal(self.delta, sent.id, self.screen)
        self.screen.print(await render_progress(self.delta, result))
        if result.status is Status.COMPLETED:
            answer = format_one_line(format_value(result.output))
            self.screen.print(Text.assemble(("Answer: ", "bold green"), answer))
        self.screen.print()
        return result

    async def _print_heading(self, title: str) -> None:
        await asyncio.sleep(self.pause_seconds)
        self._print_renderable(Rule(Text(title, "bold cyan"), align="left", style="bright_black"))

    def _print_renderable(self, drawing: RenderableType) -> None:
        self.screen.print(drawing)
        self.screen.print()
