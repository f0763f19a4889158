"""An app whose agent asks a question, and whose workflow waits for a signal."""

from delta_agents import Agent, Delta, Phase, WaitForSignal, Workflow
from delta_agents.testing import ScriptedModel, call


def build_reply(request):
    last = request.messages[-1]
    return f"Got {last.text}" if last.role == "tool" else call("ask_user", question="Which <b>?")


def create_app(store=None):
    order = Workflow("order", [Phase("pay", [WaitForSignal("paid", 86_400_000, type=int)])])
    clerk = Agent("clerk", workflows=[order], ask_user=True)
    return Delta([clerk], ScriptedModel(build_reply), store)
