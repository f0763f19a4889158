"""Reading batch items from JSONL, CSV or a directory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from delta_agents import BatchItem, DeltaError, InvalidArgumentError
from delta_agents.cli.batch_files.records import (
    Record,
    iter_csv_records,
    iter_jsonl_records,
    normalize_name,
)
from delta_agents.cli.options import parse_json
from delta_agents.cli.rendering.output import format_one_line, format_value, print_notice
from delta_agents.definitions.attachment import read_attachment
from delta_agents.definitions.files.plain_text import check_encoding, decode_text

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\"\n]+)\}")
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")


class _LocatedItem(dict[str, Any]):
    location = ""


class ItemReader:
    """Yields the valid items of a source, and reports each invalid one with its location."""

    def __init__(
        self, source: Path, template: str | None, encoding: str | None, *, has_workflow: bool
    ) -> None:
        if encoding is not None:
            check_encoding(encoding)
        self.invalid_count = 0
        self._source, self._template, self._encoding = source, template, encoding
        self._required_names = {"input" if has_workflow else "goal"}
        if template is not None:
            self._required_names = set(map(normalize_name, _PLACEHOLDER.findall(template))) - {""}
        self._seen_names = {"", "id", *BatchItem.__annotations__, *self._required_names}
        self._max_attachment_bytes = 0

    def iter_items(self, max_attachment_bytes: int, output: Path | None) -> Iterator[BatchItem]:
        """`output` is not an item, even if it is in the source directory."""
        self._max_attachment_bytes = max_attachment_bytes
        is_directory = self._source.is_dir()
        for record in self._iter_files(output) if is_directory else self._iter_records():
            item = _LocatedItem()
            item.location = record.fields["id"] if is_directory else f"line {record.line}"
            try:
                if record.error:
                    raise InvalidArgumentError(record.error)
                item.update(self._build_item(record.fields))
            except InvalidArgumentError as error:
                self.report_invalid(item, error)
            else:
                yield cast(BatchItem, item)

    def report_invalid(self, item: _LocatedItem, error: DeltaError) -> None:
        self.invalid_count += 1
        print_notice(format_one_line(f"{self._source}, {item.location}: {error}"), "red")

    def _iter_files(self, output: Path | None) -> Iterator[Record]:
        if self._template is None:
            raise InvalidArgumentError("say what to do with each file, as in --goal 'Summarise it'")
        for directory, directory_names, file_names in self._source.walk():
            directory_names[:] = sorted(name for name in directory_names if name[0] != ".")
            for name in sorted(file_names):
                path = (directory / name).absolute()
                is_ignored = name.startswith((".", "~$")) or name.lower() in _SYSTEM_FILES
                if not is_ignored and path.is_file() and not (output and path.samefile(output)):
                    label = (directory / name).relative_to(self._source).as_posix()
                    yield Record(0, {"id": label, "attachments": str(path)})

    def _iter_records(self) -> Iterator[Record]:
        suffix = self._source.suffix.lower()
        if suffix not in _JSONL_SUFFIXES + _CSV_SUFFIXES:
            raise InvalidArgumentError(
                f"{self._source} is not a directory, a .csv file or a .jsonl file; save it as one"
            )
        if not self._required_names:
            raise InvalidArgumentError("--goal must name a column, as in 'Summarise {text}'")
        try:
            text = decode_text(
                self._source.read_bytes(), self._source.name, self._encoding, is_attachment=False
            )
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {self._source}: {error.strerror}") from None
        if suffix in _JSONL_SUFFIXES:
            return iter_jsonl_records(text)
        return map(_parse_json_cells, iter_csv_records(text, self._required_names))

    def _build_item(self, fields: dict[str, Any]) -> dict[str, Any]:
        if unused := sorted(fields.keys() - self._seen_names):
            self._seen_names.update(unused)
            print_notice(format_one_line(f"Not used in the goal: {', '.join(unused)}.", 200))
        values = {name: value for name, value in fields.items() if value not in ("", None)}
        if missing := self._required_names - values.keys():
            raise InvalidArgumentError(f"it has no value for {min(missing)!r}")
        item = {name: values[name] for name in BatchItem.__annotations__ if name in values}
        if (label := values.get("label", values.get("id"))) is not None:
            item["label"] = format_value(label)
        if type(item.get("key")) is int:
            item["key"] = str(item["key"])
        if self._template is not None:
            item["goal"] = _PLACEHOLDER.sub(
                lambda match: format_value(values.get(normalize_name(match[1] or ""), match[0][0])),
                self._template,
            )
        if paths := item.get("attachments"):
            item["attachments"] = [
                read_attachment(
                    self._source.parent / str(path), self._max_attachment_bytes, self._encoding
                )
                for path in (paths if isinstance(paths, list) else [paths])
            ]
        return item


def _parse_json_cells(record: Record) -> Record:
    record.fields.pop("", None)
    try:
        for name in ("deps", "input", "untrusted"):
            if cell := record.fields.get(name):
                is_boolean = cell.lower() in ("true", "false")
                record.fields[name] = parse_json(cell.lower() if is_boolean else cell, name)
    except InvalidArgumentError as error:
        return record._replace(error=str(error))
    return record
