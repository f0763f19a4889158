"""A support desk whose model looks up the order that each goal names, and then answers."""

import itertools

from support.provider import Turn, call

from delta_agents import Agent, Budget, tool

LARGE = Budget(tokens=5_000_000)
POLICY = "Help the customer with their orders, and check each fact before you state it. " * 80


@tool
async def find_order(order: str, words: int = 3) -> str:
    """Look an order up."""
    return f"Order {order} is packed. " + "plain words " * (words // 2)


def create_desk(history=True, instructions="Be brief.", **options):
    return [Agent("desk", instructions, tools=[find_order], history=history, **options)]


def create_script(result_words=3, answer_words=0, reasoning_tokens=0):
    """For `Provider`. Every call has the same id, as on hosts that number them per reply."""

    def build_reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            text = f"Answer: {last.text[:40]}" + " more words" * (answer_words // 2)
            return Turn(text, reasoning_tokens=reasoning_tokens)
        goal = next(m.text for m in reversed(request.messages) if m.text.startswith("Where is"))
        lookup = call("find_order", order=goal.split()[2], words=result_words)
        lookup.id = "call_0"
        return Turn(calls=[lookup], raw_ids=True, reasoning_tokens=reasoning_tokens)

    return build_reply


async def send_turns(delta, numbers, key="k", budget=LARGE):
    results = [await delta.send(f"Where is A{n}", key=key, budget=budget) for n in numbers]
    return [result.raise_for_status() for result in results]


def join_texts(request):
    return "\n".join(message.text for message in request.messages)


def count_prefix_changes(requests):
    """How many requests do not start with the whole of the one before."""

    def describe_request(seen):
        messages = [(m.role, m.text, [c.id for c in m.calls], m.echo) for m in seen.messages]
        return [seen.instructions, seen.body.get("tools"), *messages]

    described = list(map(describe_request, requests))
    return sum(b[: len(a)] != a for a, b in itertools.pairwise(described))


async def list_events(delta, kind):
    return [event async for event in delta.events(follow=False) if event.kind == kind]
