import fcntl
import io
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.workers import Workers, build_reply, make_team

from delta_agents import Price, SyncDelta
from delta_agents.cli import main
from delta_agents.testing import ScriptedModel

HUNG_SECONDS = 90
CREW = """
from support.workers import build_reply, make_team
from delta_agents import Account, Budget, Delta, Price
from delta_agents.testing import ScriptedModel

model = ScriptedModel(build_reply, price=Price(input=1, output=2))
app = Delta(make_team("."), model, accounts=[Account("ops", Budget(tokens=50_000))])
"""


def without_styles(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test has a folder of its own, with `crew.py`: the team of `support.workers`."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if re.match(r"DELTA_(?!TEST)|(MODEL|COLUMNS|LINES|\w+_COLOR|\w+_API_KEY)$|TTY_", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("crew.py").write_text(CREW)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(monkeypatch):
    """Runs a command in this process and checks its exit code. `width` makes it a terminal."""

    def run(*words, code=0, width=None):
        out, err = (Screen(), Screen()) if width else (io.StringIO(), io.StringIO())
        if width:
            monkeypatch.setenv("COLUMNS", str(width))
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main([str(word) for word in words])
        ran = Ran(ended.value.code, without_styles(out.getvalue()), without_styles(err.getvalue()))
        assert ran.code == code, ran
        return ran

    return run


@pytest.fixture
def project(cli):
    """What `init` writes, as `app.py`."""
    cli("init")


@pytest.fixture
def live(folder):
    """An engine that runs the crew on the default store, while commands come and go."""
    model = ScriptedModel(build_reply, price=Price(input=1, output=2))
    with SyncDelta(make_team(folder), model, drain_ms=0) as delta:
        yield delta


@pytest.fixture
def diary(folder):
    """What the crew's actions have done, and the gates that they wait for."""
    return Workers(None, folder)


@pytest.fixture
def until():
    def poll(condition):
        deadline = time.monotonic() + HUNG_SECONDS
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return found

    return poll


class Session:
    """The command as a process of its own, in a real pseudo-terminal that it controls."""

    def __init__(self, stack, words, columns):
        self._master, inner = pty.openpty()
        stack.callback(os.close, self._master)
        fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 50, columns, 0, 0))
        # After `setsid`, the first terminal that a process opens is the one that sends it Ctrl-C.
        start = (
            "import os; os.close(os.open(os.ttyname(0), os.O_RDWR));"
            "from delta_agents.cli import main; main()"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, *map(str, words)],
            stdin=inner, stdout=inner, stderr=inner, start_new_session=True,
        )  # fmt: skip
        os.close(inner)
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        self._written, self._seen = b"", 0

    @property
    def text(self):
        return without_styles(self._written.decode(errors="ignore")).replace("\r\n", "\n")

    def expect(self, pattern):
        """Wait for a match after the last one."""
        while not (found := re.compile(pattern).search(self.text, self._seen)):
            assert self._read(), f"it ended without {pattern!r}:\n{self.text}"
        self._seen = found.end()
        return found

    def answer(self, pattern, line):
        self.expect(pattern)
        self.type(f"{line}\n")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def finish(self):
        while self._read():
            pass
        assert "Traceback" not in self.text
        return self.process.wait()

    def _read(self):
        assert select.select([self._master], [], [], HUNG_SECONDS)[0], self.text
        chunk = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            chunk = os.read(self._master, 65_536)
        self._written += chunk
        return chunk


@pytest.fixture
def terminal():
    with ExitStack() as stack:
        yield lambda *words, columns=100: Session(stack, words, columns)
