"""A service with a ceiling for each customer, a batch of tickets each, and erasure on request."""

import asyncio
import os

from delta_agents import Account, Agent, Budget, Delta
from delta_agents.testing import ScriptedModel

TICKETS = {
    "acme": ["The invoice is wrong.", "The app crashes.", "Please resend my invoice."],
    "globex": ["Sign-in fails.", "My invoice has no VAT number."],
}


def choose_reply(request) -> str:
    return "billing" if "invoice" in request.messages[0].text else "technical"


app = Delta(
    [Agent("triage", instructions="Answer with the ticket's queue: billing or technical.")],
    os.environ.get("MODEL") or ScriptedModel(choose_reply),
    accounts=[
        Account("company", Budget(tokens=200_000), "month"),
        # A family: each customer's account is created on first use, and must also fit the parent.
        Account("customer:*", Budget(tokens=50_000), "month", parent="company"),
    ],
    retention_days=90,
)


async def print_accounts(delta: Delta) -> None:
    for account in await delta.accounts(parent="company"):
        print(f"{account.name} has spent {account.spent.tokens:,} tokens")
    print(f"company has spent {(await delta.get_account('company')).spent.tokens:,} tokens")


async def main() -> None:
    async with app.replace(store=":memory:") as delta:
        for customer, tickets in TICKETS.items():
            batch = await delta.submit_batch(
                tickets,
                agent="triage",
                account=f"customer:{customer}",
                budget=Budget(tokens=20_000),
                item_budget=Budget(tokens=4_000),
                concurrency=2,
            )
            async for result in batch.results():
                print(f"{customer}: {tickets[result.index]} -> {result.output}")
        await print_accounts(delta)

        erased = await delta.erase(account="customer:acme")
        print(f"acme is erased, with {erased.tasks} tasks; {len(await delta.tasks())} remain")
        await print_accounts(delta)


if __name__ == "__main__":
    asyncio.run(main())
