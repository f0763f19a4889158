"""Every Python example in the README and the manual runs as it is printed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A page's blocks share one namespace and one event loop, like the cells of a notebook.
RUN_BLOCKS = """
import ast, asyncio, sys
def run(page, blocks):
    with asyncio.Runner() as runner:
        for line, source in blocks:
            code = compile("\\n" * line + source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if pending := eval(code, globals()):
                runner.run(pending)
run(sys.argv[1], ast.literal_eval(sys.stdin.read()))
"""


def list_code_blocks(page):
    text = page.read_text()
    return [(text.count("\n", 0, found.start(1)), found[1]) for found in BLOCK.finditer(text)]


@pytest.mark.parametrize("page", list(filter(list_code_blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_on_a_page_run(page, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", RUN_BLOCKS, page],
        input=repr(list_code_blocks(page)),
        cwd=tmp_path,
        env={"PATH": str(Path(sys.executable).parent)},  # No keys, so nothing reaches a provider.
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_to_files(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_fragments_name_existing_headings(page):
    broken_links = []
    for target, fragment in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text()
        headings = re.findall(r"^#+ (.+)", text.lower(), re.MULTILINE)
        if fragment not in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]:
            broken_links.append(f"{target}#{fragment}")
    assert broken_links == []


def test_architecture_names_only_paths_and_identifiers_of_the_source():
    package = ROOT / "src" / "delta_agents"
    files = [*package.rglob("*.py"), *package.rglob("*.sql")]
    words = set(re.findall(r"\w+", " ".join(file.read_text() for file in files)))
    names = re.findall(r"`([\w/.]+)`", (ROOT / "docs" / "architecture.md").read_text())
    paths = {name for name in names if "/" in name or name.endswith(".py")}
    assert [path for path in paths - {"src/delta_agents/"} if not (package / path).exists()] == []
    assert set(names) - paths - words == set()


@pytest.mark.parametrize(("index", "prefix"), [("README.md", "docs/"), ("mkdocs.yml", "")])
def test_every_page_is_in_the_navigation(index, prefix):
    listed = set(re.findall(rf"{prefix}([\w-]+\.md)", (ROOT / index).read_text()))
    assert {page.name for page in PAGES[1:]} - listed == set()
