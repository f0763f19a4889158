"""A research lead that hands out four questions at once, with only two subtask slots.

Two researchers start, and the other two wait in order. Each is funded from the lead's budget when
its turn comes, and gives back what it does not spend.

    python examples/research_lead.py
    MODEL=openai:gpt-6-luna python examples/research_lead.py
"""

import asyncio
import os

from delta_agents import Agent, Budget, Context, Delta, Event, Result, tool
from delta_agents.testing import ScriptedModel, call

QUESTION = "Should we open a second coffee bar at the station?"
FILES = {
    "demand": "About 9,000 people pass the unit on a weekday, most of them before 10:00.",
    "rivals": "The station has one kiosk, whose queue averages seven minutes at 08:00.",
    "costs": "Rent is 4,200 a month. The bar breaks even at 210 cups a day.",
    "permits": "A food licence takes six weeks, and the landlord allows no seating.",
}
"""Made-up findings that stand in for a search engine."""


@tool(max_calls=3)
async def read_file(ctx: Context) -> str:
    """Read what is on file about your subject."""
    await asyncio.sleep(0.1)
    return FILES[ctx.agent]


lead = Agent(
    "lead",
    "Delegate one question to every teammate in a single reply, then sum up their answers.",
    team="research",
)
researchers = [
    Agent(
        subject,
        "Read your file, and answer in two sentences at most.",
        description=f"Researches {subject}.",
        team="research",
        tools=[read_file],
    )
    for subject in FILES
]


def choose_reply(request):
    """Plays the model, so that the example runs without a key."""
    if results := [each.text for each in request.messages if each.role == "tool"]:
        return "\n".join(results)
    if request.agent == "lead":
        return [call("delegate", agent=each, goal=f"What do we know of {each}?") for each in FILES]
    return call("read_file")


app = Delta(
    [lead, *researchers],
    os.environ.get("MODEL") or ScriptedModel(choose_reply),
    default_budget=Budget(tokens=60_000),
)


async def main() -> None:
    async with app.replace(store=":memory:") as delta:
        async for item in delta.stream(QUESTION, agent="lead"):
            match item:
                case Event(kind="delegated"):
                    print(f"lead asks {item.data['agent']}")
                case Event(kind="created"):
                    budget = (await delta.inspect(item.task_id)).budget
                    print(f"{item.agent} starts with {budget.tokens:,} tokens")
                case Event(kind="completed" | "failed"):
                    print(f"{item.agent} {item.kind}")
                case Result():
                    print(f"\n{item.raise_for_status().output}")
                    print(f"\nThe whole tree spent {item.spent.tokens:,} tokens.")


if __name__ == "__main__":
    asyncio.run(main())
