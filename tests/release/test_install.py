"""The package works for someone who has no checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "delta_agents"
UV = shutil.which("uv") or ROOT / ".tools" / "bin" / "uv"


def run_command(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def demo_after_installing(requirement, folder):
    run_command(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    pins = ROOT / "constraints.txt"
    run_command(
        UV, "pip", "install", "--python", "env", "--constraint", pins, requirement, cwd=folder
    )
    return run_command(folder / "env" / "bin" / "delta-agents", "demo", cwd=folder)


@pytest.fixture
def repository(tmp_path):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    copy = tmp_path / "repository"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    run_command("git", "init", cwd=copy)
    run_command("git", "add", ".", cwd=copy)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run_command("git", *author, "commit", "--no-gpg-sign", "-m", "Copy", cwd=copy)
    return copy


def test_a_wheel_holds_every_file_of_the_package_and_runs_the_demo(repository, tmp_path):
    run_command(UV, "build", "--wheel", "--python", sys.executable, "-o", tmp_path, cwd=repository)
    (wheel,) = tmp_path.glob("*.whl")
    files = {
        path.relative_to(PACKAGE.parent).as_posix()
        for path in PACKAGE.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {Path(name).suffix for name in files} >= {".typed", ".sql", ".html", ".css", ".js"}
    with zipfile.ZipFile(wheel) as archive:
        assert files <= set(archive.namelist())
    assert "budget_exhausted" in demo_after_installing(wheel, tmp_path)


def test_a_git_url_installs_and_runs_the_demo(repository, tmp_path):
    assert "budget_exhausted" in demo_after_installing(f"git+{repository.as_uri()}", tmp_path)
