"""A workflow that cannot work is refused when it is defined."""

import pytest

from delta_agents import (
    Agent,
    Branch,
    ConfigurationError,
    Delegate,
    DeltaError,
    Phase,
    Retry,
    Workflow,
)


def define_workflow(*phases):
    return Workflow("w", phases)


MISTAKES = {
    "did you mean 'pay'": lambda: Agent(
        "a", actions=[pay], workflows=[define_workflow(Phase("p", ["pai"]))]
    ),
    "needs a phase with a step": lambda: define_workflow(Phase("p")),
    "two phases named 'p'": lambda: define_workflow(Phase("p", ["pay"]), Phase("p", ["ship"])),
    "two steps named 'pay'": lambda: define_workflow(Phase("p", ["pay", "pay"])),
    "no phase named 'q'": lambda: define_workflow(Phase("p", ["pay"], next=Branch(bool, then="q"))),
    "never end once it reaches phase 'p'": lambda: define_workflow(Phase("p", ["pay"], next="p")),
    "never end once it reaches phase 'trap'": lambda: define_workflow(
        Phase("p", ["pay"], next=Branch(bool, then="trap", otherwise="last")),
        Phase("trap", next="trap"),
        Phase("last"),
    ),
    "on_failure": lambda: Phase("p", ["pay"], on_failure="retry"),
    "0 or more": lambda: Retry(-1),
}


def pay() -> None: ...


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ConfigurationError, match=message):
        MISTAKES[message]()


MIX_UPS = {
    "an action for a phase": lambda: define_workflow(pay),
    "one step for a list": lambda: define_workflow(Phase("p", pay)),
    "a function for a workflow": lambda: Agent("a", workflows=[pay]),
    "a name for a condition": lambda: define_workflow(
        Phase("p", [pay], next=Branch("pay", then="p"))
    ),
    "one name for allow": lambda: define_workflow(Phase("p", [Delegate("b", "Go", allow="pay")])),
}


@pytest.mark.parametrize("mix_up", MIX_UPS)
def test_an_argument_of_the_wrong_kind_is_refused(mix_up):
    with pytest.raises(DeltaError):
        MIX_UPS[mix_up]()
