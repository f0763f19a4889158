"""An airline desk: triage verifies the passenger, then hands off to a specialist.

Card numbers are redacted before anything is stored. The verified booking is conversation state,
so no prompt can reach another one. A large refund awaits approval while the chat continues.

    python examples/airline_desk.py
    MODEL=openai:gpt-6-luna python examples/airline_desk.py
"""

import asyncio
import os
import re
from dataclasses import dataclass

from delta_agents import ActionError, Agent, Budget, Context, Delta, Guardrail, HookContext, action
from delta_agents.testing import ScriptedModel, call


@dataclass
class Booking:
    surname: str
    seat: str
    refundable_usd: int


@dataclass
class Passenger:
    verified_booking: str | None = None


BOOKINGS = {"QX7P2M": Booking("Okafor", "31E", 420), "LM4T9C": Booking("Silva", "12A", 90)}
type DeskContext = Context[None, Passenger]


def get_booking(ctx: DeskContext, reference: str) -> Booking:
    if reference != ctx.state.verified_booking:
        raise ActionError(f"Booking {reference} is not verified. Hand off to triage.")
    return BOOKINGS[reference]


@action(idempotent=True)
async def verify_passenger(ctx: DeskContext, reference: str, surname: str) -> str:
    """Check a booking reference against the passenger's surname."""
    if reference not in BOOKINGS or BOOKINGS[reference].surname.casefold() != surname.casefold():
        raise ActionError("No booking has that reference and surname.")
    ctx.state.verified_booking = reference
    return "Verified."


@action(idempotent=True)
async def change_seat(ctx: DeskContext, reference: str, seat: str) -> str:
    """Move the passenger to a free seat, such as 14C."""
    booking = get_booking(ctx, reference)
    if any(other.seat == seat for other in BOOKINGS.values() if other is not booking):
        raise ActionError(f"Seat {seat} is taken.")
    booking.seat = seat
    return f"Your seat is now {seat}."


@action(approval=lambda args: args["amount_usd"] > 100, defer_approval=True)
async def refund_fare(ctx: DeskContext, reference: str, amount_usd: int) -> str:
    """Refund all or part of a fare."""
    booking = get_booking(ctx, reference)
    if not 0 < amount_usd <= booking.refundable_usd:
        raise ActionError(f"At most {booking.refundable_usd} USD can be refunded.")
    booking.refundable_usd -= amount_usd
    return f"Refunded {amount_usd} USD."


def redact_cards(ctx: HookContext, text: str) -> str:
    return re.sub(r"\b(?:\d[ -]?){12,18}\d\b", "[card]", text)


seats = Agent(
    "seats",
    "Change seats. Hand off anything else.",
    description="Changes seats.",
    actions=[change_seat],
    handoffs=["refunds"],
    state_type=Passenger,
)
refunds = Agent(
    "refunds",
    "Refund fares. Hand off anything else.",
    description="Refunds fares.",
    actions=[refund_fare],
    handoffs=["seats"],
    state_type=Passenger,
)
triage = Agent(
    "triage",
    "Verify the passenger's booking reference and surname, then hand off to a specialist.",
    description="Verifies passengers.",
    actions=[verify_passenger],
    handoffs=[seats, refunds],
    guardrails=[Guardrail(on_goal=redact_cards)],
    state_type=Passenger,
)

# Each goal, as the model receives it, with the replies that stand in for a real model's.
SCRIPT = {
    "I'm Okafor, booking QX7P2M. Can I have seat 12A?": [
        call("verify_passenger", reference="QX7P2M", surname="Okafor"),
        call("hand_off", agent="seats"),
        call("change_seat", reference="QX7P2M", seat="12A"),
    ],
    "Then 14C.": [call("change_seat", reference="QX7P2M", seat="14C")],
    "Plans changed. Refund my 420 USD to [card].": [
        call("hand_off", agent="refunds"),
        call("refund_fare", reference="QX7P2M", amount_usd=420),
        "A supervisor is reviewing your refund.",
    ],
}


def choose_reply(request):
    """Plays the model: the current goal's next scripted reply, or else the latest result."""
    start = max(index for index, each in enumerate(request.messages) if each.text in SCRIPT)
    results = [each.text for each in request.messages[start:] if each.role == "tool"]
    replies = SCRIPT[request.messages[start].text]
    return replies[len(results)] if len(results) < len(replies) else results[-1]


model = os.environ.get("MODEL") or ScriptedModel(choose_reply)
app = Delta([triage, seats, refunds], model, default_budget=Budget(tokens=30_000))


async def main() -> None:
    async with app.replace(store=":memory:") as delta:
        for scripted_goal in SCRIPT:
            goal = scripted_goal.replace("[card]", "4111 1111 1111 1111")
            print(f"passenger: {goal}")
            result = (await delta.send(goal, agent=triage, key="chat-1")).raise_for_status()
            print(f"{await delta.get_active_agent(triage, key='chat-1')}: {result.output}")
        print(f"stored goal: {(await delta.inspect(result)).goal}")
        print(f"state: {await delta.get_state(triage, key='chat-1')}")

        for approval in await delta.approvals():  # A supervisor may do this days later.
            await delta.approve(approval.id, by="supervisor")
            print(f"approved {approval.action}: {(await delta.wait(approval.task_id)).output}")


if __name__ == "__main__":
    asyncio.run(main())
