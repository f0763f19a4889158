"""Skills in the Agent Skills format."""

import os

import pytest

from delta_agents import Agent, ConfigurationError, Delta
from delta_agents.testing import ScriptedModel, call

MANIFEST = """---
name: refund-policy
description: >
  Rules for refunds.
  Use before any refund.
metadata: {version: 2}
---
Refund within 30 days.
"""


@pytest.fixture
def skills(tmp_path):
    directory = tmp_path / "skills" / "refund-policy"
    (directory / "references").mkdir(parents=True)
    (directory / "SKILL.md").write_text(MANIFEST)
    (directory / "references" / "fees.md").write_text("The fee is 5 €.")
    (directory / ".env").write_text("PRIVATE")
    (tmp_path / "outside.txt").write_text("PRIVATE")
    (directory / "link.txt").symlink_to(tmp_path / "outside.txt")
    (directory / "linked").symlink_to(tmp_path)
    os.mkfifo(directory / "pipe")
    return directory.parent


async def test_model_sees_descriptions_and_loads_a_skill_and_its_file(engine, skills):
    model = ScriptedModel(
        [
            call("load_skill", name="refund-policy"),
            call("load_skill", name="refund-policy", path="references/fees.md"),
            "Done",
        ]
    )
    async with engine([Agent("a", skills=skills)], model) as delta:
        (await delta.send("Refund")).raise_for_status()
    first, second, third = model.requests
    assert first.tools[0].description.endswith(
        "- refund-policy: Rules for refunds. Use before any refund."
    )
    assert "30 days" not in repr(first)
    assert second.messages[-1].text == (
        "Refund within 30 days.\n\nFiles, which load_skill reads by path: references/fees.md"
    )
    assert third.messages[-1].text == "The fee is 5 €."


async def test_paths_outside_the_skill_and_special_files_are_refused(skills):
    paths = ["../../outside.txt", str(skills.parent / "outside.txt"), "link.txt", ".env", "pipe"]
    paths += ["linked/outside.txt", "references", "a\0b", "x" * 5000, "."]
    calls = [call("load_skill", name="refund-policy", path=path) for path in paths]
    model = ScriptedModel([[*calls, call("load_skill", name="..", path="outside.txt")], "Done"])
    async with Delta([Agent("a", skills=[skills])], model, ":memory:") as delta:
        (await delta.send("Read")).raise_for_status()
    *file_results, skill_result = (m.text for m in model.requests[1].messages if m.role == "tool")
    assert len(file_results) == len(paths)
    assert all("has no file named" in text for text in file_results)
    assert "no skill named '..'" in skill_result


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("No front matter", "must start with"),
        ("---\nname: Bad Name\ndescription: x\n---\n", "lowercase"),
        ("---\nname: ok\n---\n", "description"),
        ("---\nname: [\n---\n", "cannot be read"),
    ],
)
def test_invalid_manifest_raises_with_its_path(tmp_path, text, message):
    (tmp_path / "SKILL.md").write_text(text)
    with pytest.raises(ConfigurationError, match=f"SKILL.md.*{message}"):
        Agent("a", skills=tmp_path)


def test_missing_directory_and_link_to_another_directory_raise(skills, tmp_path):
    with pytest.raises(ConfigurationError, match="has no SKILL"):
        Agent("a", skills=tmp_path / "missing")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "linked").symlink_to(skills / "refund-policy")
    with pytest.raises(ConfigurationError, match="links to outside"):
        Agent("a", skills=tmp_path / "other")
