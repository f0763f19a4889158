"""`init`: write a small project that runs, with a test."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Argument

from delta_agents import ConflictError, InvalidArgumentError
from delta_agents.cli import options
from delta_agents.cli.rendering.output import print_json, print_result

_FILES = {
    "app.py": "app.py.txt",
    "test_app.py": "test_app.py.txt",
    "README.md": "README.md.txt",
    ".gitignore": "gitignore.txt",
}
_KEPT_IF_PRESENT = {"README.md", ".gitignore"}


def init_project(
    output_directory: Annotated[
        str, Argument(metavar="FOLDER", help="It is created if need be.")
    ] = ".",
    as_json: options.Json = False,
) -> None:
    """Write a small working project, with a test. It never overwrites a file."""
    home = Path(output_directory)
    try:
        written = _write_project(home)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write to {output_directory!r} ({error.strerror}); "
            "name a folder that you can write to"
        ) from None
    if as_json:
        print_json({"folder": str(home.resolve()), "files": written})
        return
    print_result(f"Wrote {', '.join(written)}. Next:\n")
    if home.resolve() != Path.cwd():
        print_result(f"  cd {shlex.quote(output_directory)}")
    print_result('  delta-agents run app:app "Refund order ORD-42"')
    print_result("  delta-agents chat app:app")
    print_result("  pip install pytest && pytest")
    print_result("\nIts model is scripted until you set MODEL, such as MODEL=openai:gpt-6-luna.")


def _write_project(home: Path) -> list[str]:
    present = {name for name in _FILES if (home / name).exists()}
    if in_the_way := sorted(present - _KEPT_IF_PRESENT):
        raise ConflictError(
            f"{home / in_the_way[0]} already exists; name a new folder: delta-agents init my-team"
        )
    home.mkdir(parents=True, exist_ok=True)
    written = [name for name in _FILES if name not in present]
    for name in written:
        with (home / name).open("xb") as file:
            file.write((files("delta_agents.cli") / "template" / _FILES[name]).read_bytes())
    return written
