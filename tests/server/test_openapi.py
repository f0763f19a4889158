"""The API's description, and Schemathesis's attempts to break what it describes."""

import asyncio
import os
from itertools import cycle

import schemathesis
from schemathesis.engine import events, from_schema
from server.shop import ADMIN, build_auth_header, stock

EXAMPLES = int(os.environ.get("DELTA_FUZZ_EXAMPLES", "6"))
NAMING_AN_AGENT = {"/v1/tasks": "agent", "/v1/stream": "agent", "/v1/messages": "to"}
CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
)


def run_fuzzer(document, address, ids):
    """The operations that were called, and what went wrong."""
    phases = {name: {"enabled": False} for name in ("examples", "stateful")}
    config = schemathesis.Config.from_dict(
        {
            "seed": 7,
            "base-url": address,
            "headers": build_auth_header(ADMIN),
            "request-timeout": 120,
            "suppress-health-check": ["all"],
            "checks": {"enabled": False} | {name: {"enabled": True} for name in CHECKS},
            "generation": {"max-examples": EXAMPLES, "database": "none", "no-shrink": True},
            "phases": phases | {"coverage": {"unexpected-methods": []}},
        }
    )
    schema = schemathesis.openapi.from_dict(document, config=config)
    real, called = cycle([True, True, False]), set()

    @schemathesis.hook
    def before_call(_, case, kwargs):
        called.add(case.operation.label)
        # Nothing may wait for a task that a person blocks.
        query = case.query if isinstance(case.query, dict) else {}
        case.query = query | {"follow": "false"} | ({"wait_ms": 1} if "wait_ms" in query else {})
        # Made-up names would leave all that comes after "not found" untried.
        if next(real):
            case.path_parameters = {name: ids.get(name, 1) for name in case.path_parameters}
            if isinstance(case.body, dict) and case.path in NAMING_AN_AGENT:
                case.body = case.body | {NAMING_AN_AGENT[case.path]: "triage"}

    faults = []
    for event in from_schema(schema).execute():
        if isinstance(event, events.NonFatalError | events.FatalError):
            faults.append(repr(getattr(event, "value", event)))
        elif isinstance(event, events.ScenarioFinished):
            faults += [
                f"{check.failure_info.failure}\n{check.failure_info.code_sample}"
                for checks in event.recorder.checks.values()
                for check in checks
                if check.failure_info
            ]
    schemathesis.hooks.unregister(before_call)
    return called, faults


async def test_schemathesis_finds_no_500_and_no_answer_unlike_its_description(
    site, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    document = (await site.admin.get("/openapi.json")).json()
    called, faults = await asyncio.to_thread(run_fuzzer, document, site.address, await stock(site))
    assert not faults, "\n\n".join(faults)
    assert called == {
        f"{method.upper()} {path}"
        for path, methods in document["paths"].items()
        for method in methods
    }
