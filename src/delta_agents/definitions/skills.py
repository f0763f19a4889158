"""Skills in the Agent Skills format, offered through the `load_skill` tool."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from delta_agents import limits
from delta_agents.definitions.action import Action, tool
from delta_agents.definitions.attachment import Attachment
from delta_agents.errors import (
    ActionError,
    ConfigurationError,
    build_missing_extra_error,
    format_unknown_name,
)
from delta_agents.text import replace_surrogates

type SkillDirectories = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_MANIFEST = "SKILL.md"
_FRONT_MATTER = re.compile(r"---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_VALID_NAME = re.compile(r"(?=.{1,64}\Z)[^\W_]+(-[^\W_]+)*")
_MAX_DESCRIPTION_LENGTH = 1024
_MAX_LISTED_FILES = 100


@dataclass(frozen=True, slots=True)
class _Skill:
    name: str
    description: str
    instructions: str
    directory: Path
    """Absolute, with symbolic links resolved."""

    def format_instructions(self) -> str:
        paths = list(islice(self._iter_paths(), _MAX_LISTED_FILES + 1))
        paths[_MAX_LISTED_FILES:] = ["..."] if len(paths) > _MAX_LISTED_FILES else []
        listing = f"\n\nFiles, which load_skill reads by path: {', '.join(paths)}" if paths else ""
        return self.instructions + listing

    def read_file(self, path: str) -> str | Attachment:
        file = self._resolve_file(path)
        if file is None:
            raise ActionError(
                f"skill {self.name!r} has {format_unknown_name('file', path, self._iter_paths())}"
            )
        with file.open("rb") as stream:
            data = stream.read(limits.SKILL_FILE_BYTES + 1)
        if len(data) > limits.SKILL_FILE_BYTES:
            raise ActionError(f"{path!r} exceeds the limit of {limits.SKILL_FILE_BYTES:,} bytes")
        try:
            is_text = not data.startswith(b"%PDF") and b"\0" not in data
            return data.decode("utf-8-sig") if is_text else Attachment(data, file.name)
        except UnicodeDecodeError:
            return Attachment(data, file.name)

    def _resolve_file(self, path: str) -> Path | None:
        """None unless `path` resolves to a regular, non-hidden file inside `directory`."""
        try:
            file = (self.directory / path).resolve(strict=True)
            parts = file.relative_to(self.directory).parts
        except OSError, ValueError:
            return None
        return file if file.is_file() and not any(part[0] == "." for part in parts) else None

    def _iter_paths(self) -> Iterator[str]:
        for parent, directory_names, file_names in self.directory.walk():
            directory_names[:] = sorted(name for name in directory_names if name[0] != ".")
            for name in sorted(file_names):
                path = (parent / name).relative_to(self.directory).as_posix()
                if path != _MANIFEST and self._resolve_file(path):
                    yield path


def build_skill_tool(directories: SkillDirectories) -> Action:
    """Read each `SKILL.md`, and return the tool whose description lists the skills.

    Raises:
        ConfigurationError: A directory has no skill, a `SKILL.md` is invalid, or names collide.
    """
    skills: dict[str, _Skill] = {}
    for root in directories if isinstance(directories, list | tuple) else [directories]:
        if not isinstance(root, str | os.PathLike):
            raise ConfigurationError("skills must be a directory, or a list of directories")
        for skill in _read_skills(Path(root).resolve()):
            if (other := skills.setdefault(skill.name, skill)).directory != skill.directory:
                raise ConfigurationError(
                    f"{other.directory} and {skill.directory} both define skill {skill.name!r}; "
                    "rename one"
                )

    def load_skill(name: str, path: str | None = None) -> str | Attachment:
        if name not in skills:
            raise ActionError(format_unknown_name("skill", name, skills))
        return skills[name].read_file(path) if path else skills[name].format_instructions()

    description = (
        "Load a skill's instructions, or with `path` one of its files. When a skill fits the task, "
        "load it first and follow it. Skills:"
    )
    description += "".join(f"\n- {skill.name}: {skill.description}" for skill in skills.values())
    return replace(tool(load_skill, description=description), preload=True)


def _read_skills(root: Path) -> list[_Skill]:
    manifests = sorted(root.glob(_MANIFEST)) or sorted(root.glob(f"[!.]*/{_MANIFEST}"))
    if not manifests:
        raise ConfigurationError(
            f"skills: {root} has no {_MANIFEST}, in itself or in a subdirectory; check the path"
        )
    for manifest in manifests:
        if not manifest.resolve().is_relative_to(root):
            raise ConfigurationError(
                f"skills: {manifest} links to outside {root}; list its real directory in skills="
            )
    return [_read_skill(manifest) for manifest in manifests]


def _read_skill(manifest: Path) -> _Skill:
    try:
        import yaml
    except ImportError:
        raise build_missing_extra_error("Agent(skills=)", "skills") from None
    try:
        text = manifest.read_text("utf-8-sig")
        match = _FRONT_MATTER.match(text)
        # BaseLoader leaves every scalar a string, so `name: 2048` and `name: no` stay names.
        fields = yaml.load(match[1], yaml.BaseLoader) if match else None
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise ConfigurationError(f"{manifest} cannot be read: {error}") from None
    if not (match and isinstance(fields, dict)):
        raise ConfigurationError(
            f"{manifest} must start with `name:` and `description:` between two `---` lines"
        )
    name, description = fields.get("name"), fields.get("description")
    if not (isinstance(name, str) and _VALID_NAME.fullmatch(name) and name == name.lower()):
        raise ConfigurationError(
            f"{manifest}: name must be up to 64 lowercase letters, digits and single hyphens; "
            f"got {name!r}"
        )
    if not (
        isinstance(description, str) and 0 < len(description.strip()) <= _MAX_DESCRIPTION_LENGTH
    ):
        raise ConfigurationError(
            f"{manifest}: description must be 1 to {_MAX_DESCRIPTION_LENGTH:,} characters of text"
        )
    summary = replace_surrogates(" ".join(description.split()))
    return _Skill(name, summary, text[match.end() :].strip(), manifest.parent.resolve())
