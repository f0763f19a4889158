"""The command as a whole: its help, its manual and its start."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from support.workers import encode_plan

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
OPTION = r"(?<![\w-])--[a-z][a-z-]*"


def commands_in(help_text):
    return re.findall(r"^│ ([a-z]+) ", help_text, re.MULTILINE)


def test_the_manual_has_every_command_and_option_and_no_other(cli):
    names = commands_in(cli("--help").out)
    for group in ("account", "batches", "history", "schedules", "store", "tokens"):
        names.remove(group)
        names += [f"{group} {verb}" for verb in commands_in(cli(group, "--help").out)]
    helps = {name: cli(*name.split(), "--help", width=200).out for name in names}

    assert [name for name in names if not re.search(rf"`{name}\b", MANUAL)] == []
    offered = {option for text in helps.values() for option in re.findall(OPTION, text)}
    assert offered | {"--version"} == set(re.findall(OPTION, MANUAL))
    assert {n for n in names if "--json" not in helps[n]} == {
        "batch",
        "export",
        "demo",
        "chat",
        "worker",
        "serve",
        "mcp",
    }


def test_it_knows_its_version_and_suggests_a_command(cli):
    assert cli("--version").out == f"delta-agents {version('delta-agents')}\n"
    assert "'tasks'" in cli("taks", code=2).err


def test_listing_tasks_imports_no_sdk_server_or_other_command(cli):
    cli("run", "crew", encode_plan())
    script = Path(sys.executable).with_name("delta-agents")
    command = [sys.executable, "-X", "importtime", script, "tasks"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "completed" in ran.stdout and "rich.table" in loaded
    assert not loaded & {
        "openai", "anthropic", "genai_prices", "fastapi", "psycopg", "mcp", "httpx2", "aiohttp",
        "pygments", "markdown_it", "http.server", "delta_agents.cli.apps", "delta_agents.testing",
    }  # fmt: skip
