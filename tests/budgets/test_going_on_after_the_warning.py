"""The warning that the budget is nearly spent is advice: a model may still finish its work."""

from support.single_agent import make_clerk, make_refund_action, sqlite_only
from support.team import get_prompt_text

from delta_agents import Budget, action
from delta_agents.testing import ScriptedModel, call


@sqlite_only
async def test_a_model_that_goes_on_and_fits_completes(engine):
    refund, _ = make_refund_action()
    read = action(name="read")(lambda: f"Page {model.request_count}: " + "word " * 300)

    def script(request):
        if "nearly spent" not in get_prompt_text(request):
            return call("read")
        return "Done" if "refunded" in get_prompt_text(request) else call("refund", amount=1)

    model = ScriptedModel(script)
    async with engine(make_clerk(read, refund), model) as delta:
        # Whether one more turn fits depends on where in a turn the budget runs out.
        done = [await delta.send("Go", budget=Budget(tokens=n)) for n in range(3000, 9000, 1000)]
    assert "Done" in {each.output for each in done}
    assert {each.code for each in done} <= {None, "budget_exhausted"}
