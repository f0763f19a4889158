"""Install the package with each extra alone, and run a smoke test of that extra."""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = os.environ.get("UV", "uv")
SMOKE_TESTS = {
    "anthropic": "from delta_agents.models import Anthropic; import anthropic;"
    " Anthropic('claude-haiku-4-5', api_key='unused').check()",
    "evals": "import delta_agents.evals",
    "mcp": "from delta_agents.mcp import MCPServer, serve",
    "office": "from delta_agents.definitions.files import excel, word",
    "otel": "import delta_agents.runtime.telemetry.interceptor",
    "pdf": "import pypdf, delta_agents.models.client.media",
    "postgres": "from delta_agents.store.postgres import PostgresDriver",
    "pydantic-ai": "import delta_agents.models.providers.bridge_calls",
    "server": "from delta_agents import Delta; from delta_agents.server import create_app;"
    " create_app(Delta())",
    "skills": "import yaml, delta_agents.definitions.skills",
}


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in project["optional-dependencies"]:
        with tempfile.TemporaryDirectory() as venv_directory:
            python = Path(venv_directory, "bin", "python")
            subprocess.run(
                [UV, "venv", "-q", "--python", sys.executable, venv_directory], check=True
            )
            install = [UV, "pip", "install", "-q", "--python", python, f"{ROOT}[{extra}]"]
            subprocess.run(install, check=True)
            subprocess.run([python, "-c", SMOKE_TESTS[extra]], cwd=venv_directory, check=True)
        print(f"{extra}: installs and works alone")


if __name__ == "__main__":
    main()
