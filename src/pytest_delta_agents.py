"""Fixtures for testing agents.

Pytest loads this in every run wherever the package is installed. It lies outside the package so
that a run which uses none of it does not import the engine. Its imports are inside functions
because pytest reads every attribute of a plugin, which would resolve a `lazy import`.
"""

import copy
import inspect
from collections.abc import Generator, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from delta_agents import Delta, SyncDelta

_ALLOW_OPTION = "forbid_real_models"
_TEST_DEFAULTS = {"backoff_ms": 1, "drain_ms": 1000}
_ENGINES = pytest.StashKey[AsyncExitStack]()


def pytest_addoption(parser: pytest.Parser) -> None:
    description = "fail any request to a real model, except in tests marked real_models"
    parser.getgroup("delta-agents").addoption(
        "--forbid-real-models", action="store_true", help=description
    )
    parser.addini(_ALLOW_OPTION, description, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "real_models: may call real models when others may not")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """A hook rather than a fixture, so that the restriction covers fixtures of every scope too."""
    with ExitStack() as stack:
        is_on = item.config.getoption(_ALLOW_OPTION) or item.config.getini(_ALLOW_OPTION)
        if is_on and not item.get_closest_marker("real_models"):
            from delta_agents.testing import forbid_real_models

            stack.enter_context(forbid_real_models())
        return (yield)


@pytest.fixture(name="forbid_real_models")
def forbid_real_models_fixture() -> Iterator[None]:
    """Makes every request to a real model fail before anything is sent."""
    from delta_agents.testing import forbid_real_models

    with forbid_real_models():
        yield


@pytest.fixture
def make_sync_delta() -> Iterator[Any]:
    """`make_sync_delta(agents, model, ...)` gives an open `SyncDelta` on a store in memory."""
    from delta_agents import SyncDelta

    def create_engine(agents: Any = (), model: Any = None, **options: Any) -> SyncDelta:
        return stack.enter_context(SyncDelta(**_build_arguments(agents, model, options)))

    with ExitStack() as stack:
        yield create_engine


@pytest.fixture
def make_delta(request: pytest.FixtureRequest) -> Any:
    """`await make_delta(agents, model, ...)` gives an open `Delta` on a store in memory."""
    if not inspect.iscoroutinefunction(request.function):
        pytest.fail("make_delta is for `async def` tests; use make_sync_delta", pytrace=False)
    engines = request.node.stash[_ENGINES] = AsyncExitStack()

    async def create_engine(agents: Any = (), model: Any = None, **options: Any) -> Delta:
        from delta_agents import Delta

        return await engines.enter_async_context(Delta(**_build_arguments(agents, model, options)))

    return create_engine


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Engines must close on the loop that opened them, so they close as part of the test.

    An async fixture could do that too, but only for one of the plugins that run async tests.
    """
    engines = item.stash.get(_ENGINES, None)
    if engines is None or not isinstance(item, pytest.Function):
        return (yield)
    test = item.obj

    @wraps(test)
    async def run_and_close_engines(*args: Any, **kwargs: Any) -> Any:
        async with engines:
            return await test(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item, "obj", run_and_close_engines)
        return (yield)


def _build_arguments(agents: Any, model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`agents` may be an application's engine, whose other arguments then carry over."""
    from delta_agents import Agent, Delta, SyncDelta

    app = agents.replace_with_async() if isinstance(agents, SyncDelta) else agents
    app_arguments = app._constructor_arguments if isinstance(app, Delta) else {"agents": app}
    arguments = {**app_arguments, "store": ":memory:", "work": True, **_TEST_DEFAULTS, **options}
    if model is not None:
        team = [app] if isinstance(app, Agent) else app_arguments["agents"]
        arguments |= {"model": model, "agents": [_remove_agent_model(agent) for agent in team]}
    return arguments


def _remove_agent_model(agent: Any) -> Any:
    if getattr(agent, "model", None):
        agent = copy.copy(agent)
        agent.model = None
    return agent
