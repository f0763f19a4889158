"""`delta-agents batch`: its input formats, its output, and continuing."""

import csv
import json
from pathlib import Path

import pytest

APP = """
import asyncio
from pathlib import Path
from delta_agents import Agent, Delta
from delta_agents.testing import ScriptedModel

async def build_reply(request):
    goal = request.messages[0].text
    with open("goals.log", "a") as log:
        print(ascii(goal), file=log)
    while goal == "hold" and not Path("released").exists():
        await asyncio.sleep(0.02)
    return goal

app = Delta([Agent("echo")], ScriptedModel(build_reply))
"""
CLEAN = 'id,goal\n1,"Café, £5"\n2,"two\nlines"\n'


@pytest.fixture(autouse=True)
def write_app(folder):
    Path("echo.py").write_text(APP)


def parse_outputs(ran):
    return [(row["label"], row["output"]) for row in map(json.loads, ran.out.splitlines())]


def count_requests():
    return len(Path("goals.log").read_text().splitlines())


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.csv", CLEAN.encode()),
        (
            "in.csv",
            'Report\r\n;\r\n ID ;Goal;\r\n1;Café, £5;\r\n;;\r\n2;"two\r\nlines";'.encode(
                "utf-8-sig"
            ),
        ),
        ("in.txt", 'goal\tid\nCafé, £5\t1\n\ngoal\tid\n"two\nlines"\t2\n'.encode("utf-16")),
        (
            "in.jsonl",
            '{"id": 1, "goal": "Café, £5"}\n\n{"id": "2", "goal": "two\\nlines"}'.encode(),
        ),
    ],
)
def test_every_input_format_gives_the_same_results(cli, name, data):
    Path(name).write_bytes(data)
    assert parse_outputs(cli("batch", "echo", name)) == [("1", "Café, £5"), ("2", "two\nlines")]


def test_bad_rows_are_reported_by_line_and_only_they_run_after_a_correction(cli):
    Path("in.csv").write_text('id,goal\n1,a\n2,"unclosed\n3,c\n4,d,extra\n5,\n6,"f"\n')
    ran = cli("batch", "echo", "in.csv", code=1)
    assert parse_outputs(ran) == [("1", "a"), ("3", "c"), ("6", "f")]
    for expected in ("line 3: a quote", "line 5: it has 3 cells", "line 6: it has no value"):
        assert expected in ran.err
    Path("in.csv").write_text("id,goal\n1,a\n2,b\n3,c\n6,f\n")
    ran = cli("batch", "echo", "in.csv")
    assert parse_outputs(ran) == [("1", "a"), ("2", "b"), ("3", "c"), ("6", "f")]
    assert count_requests() == 4


def test_an_edited_copy_runs_only_its_changed_rows_unless_it_has_a_new_name(cli):
    Path("in.csv").write_text("id,goal\n1,a\n2,b\n3,c\n4,d\n")
    cli("batch", "echo", "in.csv")
    Path("copy.csv").write_text("id,goal\n3,c\n2,edited\n1,a\n")
    ran = cli("batch", "echo", "copy.csv")
    assert (parse_outputs(ran), count_requests()) == ([("3", "c"), ("2", "edited"), ("1", "a")], 5)
    assert "earlier run" in ran.err
    cli("batch", "echo", "copy.csv", "--name", "again")
    assert count_requests() == 8


def test_bad_jsonl_lines_are_reported_and_lose_no_other(cli):
    Path("in.jsonl").write_text('"a"\n{"goal": \n{"goal": 5}\n7\n{"goal": "b"}\n')
    ran = cli("batch", "echo", "in.jsonl", code=1)
    assert parse_outputs(ran) == [(None, "a"), (None, "b")]
    assert all(f"in.jsonl, line {line}: " in ran.err for line in (2, 3, 4))


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("in.csv", "text\na\n", (), "has the columns 'goal'"),
        ("in.csv", "goal,Goal\na,b\n", (), "two columns named 'goal'"),
        ("in.json", '[\n"a"\n]', (), "not JSONL"),
        ("in.csv", "goal\na\0\n", (), "NUL character"),
        ("in.jsonl", "", (), "no valid item"),
        ("in.xlsx", "", (), "save it as one"),
        ("in.csv", CLEAN, ("--output", "in.csv"), "overwrite the input"),
        ("in.csv", CLEAN, ("--output", "missing/out.csv"), "cannot write"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(cli, name, text, options, message):
    Path(name).write_text(text)
    assert message in cli("batch", "echo", name, *options, code=2).err
    assert not Path("goals.log").exists()


def test_csv_output_escapes_formulas(cli):
    Path("in.csv").write_text("Cell Text\nSUM(1,2)\n")
    cli("batch", "echo", "in.csv", "--goal", "={cell text} {{x}}", "--output", "out.csv")
    [row] = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (row["status"], row["output"]) == ("completed", "'=SUM(1,2) {x}")


def test_a_directory_gives_one_item_per_file_except_the_output(cli):
    Path("files/nested").mkdir(parents=True)
    for name in ("a.txt", "nested/b.txt", ".hidden"):
        Path("files", name).write_text(f"content of {name}")
    for _ in range(2):
        cli("batch", "echo", "files", "--goal", "Read {id}", "--output", "files/out.jsonl")
    rows = list(map(json.loads, Path("files/out.jsonl").read_text().splitlines()))
    assert ([row["label"] for row in rows], count_requests()) == (["a.txt", "nested/b.txt"], 2)
    assert "content of nested/b.txt" in rows[1]["output"]


def test_a_raised_ceiling_continues_a_blocked_batch(cli):
    Path("in.csv").write_text("goal\na\nb\n")
    assert (
        "--retry-failed"
        in cli("batch", "echo", "in.csv", "--tokens", "1", "--concurrency", "1", code=6).err
    )
    ran = cli("batch", "echo", "in.csv", "--tokens", "50k", "--retry-failed")
    assert parse_outputs(ran) == [(None, "a"), (None, "b")]


def test_a_detached_batch_can_be_listed_paused_and_aborted(cli):
    Path("in.csv").write_text(CLEAN)
    batch_id = cli("batch", "echo", "in.csv", "--detach").out.strip()
    assert "2 queued" in cli("batches", "list").out
    for verb, status in (("pause", "paused"), ("resume", "running"), ("abort", "aborted")):
        assert cli("batches", verb, batch_id[:10], "--json").json["status"] == status


def test_a_batch_shows_progress_and_continues_after_ctrl_c(cli, terminal):
    Path("in.csv").write_text("goal\na\nhold\nc\n")
    session = terminal("batch", "echo", "in.csv", "--concurrency", "1")
    session.expect(r"1/3.*projected")
    session.type("\x03")
    session.expect("same command")
    Path("released").touch()
    assert session.finish() == 130
    assert [output for _, output in parse_outputs(cli("batch", "echo", "in.csv"))] == [
        "a",
        "hold",
        "c",
    ]
    assert count_requests() == 3
