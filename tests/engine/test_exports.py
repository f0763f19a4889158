"""What `import delta_agents` offers, and what it leaves unloaded."""

from importlib.util import find_spec

from support.running import start_python_process

import delta_agents

PUBLIC = """
    Erased
    Account AccountChange AccountState
    Action ActionError Agent AgentBusyError Approval Attachment Branch Budget
    Batch BatchItem BatchProgress BatchResult SyncBatch
    BudgetError CacheUsage
    Clock ConfigurationError ConflictError ContentCost Context Cost Delegate Delta
    DeltaError END Effect Estimate Event Execution Health InvalidArgumentError LimitError Memory
    Message Money NotFoundError Overload
    Page PartialOutput Phase Price Pruned Question Result Retry RosterEntry Run
    Sleep Spend Status Step StoreError SyncDelta TaskContext
    TaskNotCompletedError TaskState TaskSummary
    Schedule ScheduleState
    TextDelta Toolset
    Turn Trusted
    Untrusted Unresolved WaitForSignal Workflow action copy_store tool
    CallRequest CallResponse Guardrail HookContext Hooks ModelRequest ModelRetry Refusal Skip
    TaskEnd
"""
UNUSED_LIBRARIES = """
aiohttp anthropic chardet cronsim docstring_parser fastapi genai_prices httpx2 jinja2 jsonschema
mammoth mcp openai openpyxl opentelemetry procrastinate psycopg pydantic_ai pypdf rich
snowballstemmer typer uvicorn yaml
"""
UNUSED_FEATURES = """
audit cli definitions.files.office definitions.files.plain_text definitions.skills
engine.batches.loader governance.provenance governance.value_matching mcp runtime.hooks
runtime.operations.erasure runtime.lifecycle.signals runtime.planner.workflows runtime.setup
runtime.telemetry search_terms server store.maintenance.copying store.maintenance.erasure
store.maintenance.pruning store.postgres sync testing
definitions.hooks.values engine.streams models.providers.anthropic models.providers.openai_chat
"""


def test_the_public_names_change_only_on_purpose():
    assert sorted(delta_agents.__all__) == sorted(PUBLIC.split())
    assert [name for name in PUBLIC.split() if not hasattr(delta_agents, name)] == []


def test_importing_the_package_loads_no_provider_sdk_extra_or_optional_feature():
    with start_python_process("import sys, delta_agents; print(*sys.modules)") as child:
        loaded = set(child.stdout.read().split())
    assert "delta_agents.engine" in loaded
    features = {f"delta_agents.{name}" for name in UNUSED_FEATURES.split()}
    assert [name for name in sorted(features) if not find_spec(name)] == []
    assert loaded & {*UNUSED_LIBRARIES.split(), *features} == set()
