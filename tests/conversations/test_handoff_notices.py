"""The resolution of an unknown outcome reaches the task that made the call, across handoffs."""

from support.conversations import join_texts

from delta_agents import Agent, Budget, action
from delta_agents.testing import ScriptedModel, call


async def test_a_subtask_of_the_first_agent_does_not_consume_the_notice_of_its_root(engine):
    @action
    def pay(order: str) -> str:
        """Pay an order."""
        raise ConnectionError

    @action(approval=True)
    def confirm() -> str:
        """Wait for an operator."""
        return "Confirmed."

    agents = [
        Agent("desk", actions=[pay], handoffs=["lead"], team="shop"),
        Agent("lead", actions=[confirm], handoffs=["desk"], team="shop"),
    ]
    model = ScriptedModel(
        [
            call("pay", order="A1"),
            call("hand_off", agent="lead"),
            [call("confirm"), call("delegate", agent="desk", goal="Check the stock")],
            "In stock.",
            "Done.",
        ]
    )
    async with engine(agents, model) as delta:
        blocked = await delta.send("Pay A1", agent="desk", key="k", budget=Budget(tokens=100_000))
        await delta.resolve(blocked.unresolved[0].id, happened=True)
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "Done."
    assert "did happen. Do not repeat it" in join_texts(model.requests[-1])
