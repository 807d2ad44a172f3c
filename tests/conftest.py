import gc
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from toolkit import diagnostics
from toolkit.diagnostics._context import open_layers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

pytest_plugins = ["servers", "warm_starts"]

# `nohup` and background jobs ignore these, and so would the programs that the tests start.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

REPO = Path(__file__).parent.parent


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More than the cores, since many tests wait. Each needs about 2 GB with its children."""
    return min(os.cpu_count() + 2, 8)


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and each worker must collect the same names."""
    return argname if isinstance(val, bytes) else None


def pytest_configure(config):
    config.addinivalue_line("markers", "processes: starts Python; set from the test's fixtures")


def pytest_itemcollected(item):
    if {"python", "launch", "machine"} & set(item.fixturenames):
        item.add_marker("processes")


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Hide the libraries' million objects from the collector, whose lists a run searches.

    What is hidden is never collected, so it must not be an earlier test's unfinished loop.
    """
    hide_the_heap()


@pytest.fixture
def _smallest_heap(_no_loops_left_open):
    """For the trainers, which import as they go, and collect at each start."""
    hide_the_heap()


def hide_the_heap():
    gc.collect()
    if "Context:" not in diagnostics.capture(Exception()).text():
        gc.freeze()


@pytest.fixture(autouse=True)
def _no_loops_left_open(_small_heap):
    """An earlier test's unfinished loop would show in this one's crash reports."""
    gc.collect()
    open_layers.clear()  # A library may hold on to it.


@pytest.fixture(autouse=True)
def _no_terminal_width(monkeypatch):
    """Tables fit themselves to it, and pytest's workers set it."""
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture(scope="session")
def repo():
    return REPO


@pytest.fixture
def write(tmp_path):
    """Write dedented text to a file in the test's folder, and return its path."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def python(tmp_path):
    """Run a fresh Python in the test's folder."""

    def python(*args, env=None, timeout=200, **options):
        return subprocess.run(
            [sys.executable, *map(str, args)],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
            **{"cwd": tmp_path, **options},
        )

    return python


@pytest.fixture
def cli(python):
    """Run the `toolkit` command in the test's folder."""
    return lambda *args, **options: python("-m", "toolkit", *args, **options)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `toolkit` in this process, in the test's folder. Return its status and its output."""
    from toolkit.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(*words, **env):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["toolkit", *map(str, words)])
            for name, value in env.items():
                patch.setenv(name, value)
            with pytest.raises(SystemExit) as leaving:
                main()
        return leaving.value.code, "".join(capsys.readouterr())

    return command


@pytest.fixture
def torchrun(python):
    """Run torchrun with two ranks, on loopback. Keywords are environment variables."""
    pytest.importorskip("torch")
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    return lambda *args, **env: python(*launcher, *args, env={"GLOO_SOCKET_IFNAME": "lo", **env})
