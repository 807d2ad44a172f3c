import errno
import fcntl
import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from toolkit import ToolkitError, datasets
from toolkit.datasets import DataError

pa = pytest.importorskip("pyarrow")


def jsonl(path, number, rows=1):
    path.write_text(f'{{"x": {number}}}\n' * rows)
    return path


def first(path):
    return datasets.TableDataset(path)[0]["x"].item()


def entries(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


def in_child(function):
    """Start a fork that exits with the function's result."""
    if not (child := os.fork()):
        try:
            os._exit(function())
        finally:
            os._exit(99)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def before_sealing(monkeypatch, action):
    """Run `action` in a builder when its files are written, but not yet in their place."""
    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (action(), sync(descriptor)))


def test_a_changed_file_is_converted_again_even_with_its_old_size_and_time(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", 1)
    before = path.stat()
    assert first(path) == 1
    while jsonl(path, 2).stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.01)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first(path) == 2


def test_one_process_builds_while_the_others_wait(tmp_path, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", 7)
    before_sealing(
        monkeypatch, lambda: ((tmp_path / f"built-{os.getpid()}").touch(), time.sleep(0.3))
    )
    children = [in_child(lambda: first(path)) for _ in range(3)]
    assert list(map(status_of, children)) == [7, 7, 7]
    assert len(list(tmp_path.glob("built-*"))) == 1


def test_processes_that_open_the_same_files_share_the_work(tmp_path, monkeypatch):
    paths = [jsonl(tmp_path / f"{number}.jsonl", 7) for number in range(2)]

    def wait_for_the_other_builder():
        (tmp_path / f"builder-{os.getpid()}").touch()
        signal.alarm(60)
        while len(list(tmp_path.glob("builder-*"))) < 2:
            time.sleep(0.01)

    before_sealing(monkeypatch, wait_for_the_other_builder)
    children = [in_child(lambda: first(paths)) for _ in range(2)]
    assert list(map(status_of, children)) == [7, 7]


def test_a_killed_builder_leaves_nothing_that_is_used_or_stays(tmp_path, cache_folder, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", 7)
    with monkeypatch.context() as patch:
        before_sealing(patch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        assert status_of(in_child(lambda: first(path))) == -signal.SIGKILL
    assert [name[-4:] for name in entries(cache_folder)] == [".tmp"]
    assert first(path) == 7
    assert [name[-4:] == ".tmp" for name in entries(cache_folder)] == [False]


def test_a_full_disk_is_an_oserror_that_says_what_to_do(tmp_path, cache_folder, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    before_sealing(monkeypatch, fail)
    with pytest.raises(OSError, match="TOOLKIT_CACHE_DIR"):
        first(jsonl(tmp_path / "a.jsonl", 7))
    assert not entries(cache_folder)


def test_it_works_on_a_file_system_without_locks_and_syncing(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(os, "fsync", refuse)
    assert first(jsonl(tmp_path / "a.jsonl", 7)) == 7


def test_a_file_system_without_mmap_is_named_and_no_file_is_called_damaged(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError("Memory mapping file failed: No such device")

    monkeypatch.setattr(pa, "memory_map", refuse)
    with pytest.raises(DataError, match=r"a\.jsonl.*no mmap") as caught:
        first(jsonl(tmp_path / "a.jsonl", 7))
    assert "damaged" not in caught.value.problem


@pytest.mark.parametrize("name", ["0.arrow", "entry.json"])
def test_an_entry_with_a_cut_file_is_built_again(tmp_path, cache_folder, name):
    assert first(path := jsonl(tmp_path / "a.jsonl", 7)) == 7
    os.truncate(next(cache_folder.glob(f"*/{name}")), 20)
    assert first(path) == 7


def test_an_entry_that_is_damaged_within_is_named(tmp_path, cache_folder):
    first(path := jsonl(tmp_path / "a.jsonl", 7))
    (stored,) = cache_folder.glob("*/0.arrow")
    stored.write_bytes(b"?" * stored.stat().st_size)
    with pytest.raises(DataError, match=f"Remove {stored.parent}"):
        first(path)


def test_the_limit_removes_the_oldest_and_never_what_is_in_use(tmp_path, cache_folder, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE_LIMIT", "55 kB")
    paths = [jsonl(tmp_path / f"{number}.jsonl", number, rows=1000) for number in range(5)]
    held = datasets.TableDataset(paths[0])
    assert status_of(in_child(lambda: sum(map(first, paths[1:])))) == 10
    kept = [json.loads(path.read_text())["about"] for path in cache_folder.glob("*/entry.json")]
    assert sorted(kept) == [str(paths[number]) for number in (0, 3, 4)]
    with pytest.warns(UserWarning, match="grows past its limit"):
        assert len(datasets.TableDataset(paths)) == 5 * len(held)


@pytest.mark.parametrize(
    ("name", "value"), [("TOOLKIT_CACHE_LIMIT", "lots"), ("TOOLKIT_CACHE_DIR", "s3://bucket")]
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ToolkitError, match=value):
        first(jsonl(tmp_path / "a.jsonl", 7))


def test_the_command_lists_and_clears_only_our_unused_entries(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE_DIR", str(root := tmp_path / "cache"))
    held = datasets.TableDataset(jsonl(tmp_path / "held.jsonl", 1))
    first(jsonl(tmp_path / "\x1b[2J.jsonl", 2))
    (root / "my-results").mkdir()
    monkeypatch.delenv("TOOLKIT_CACHE_DIR")
    listing = cli("cache", "list", "--dir", root).stdout
    assert "held.jsonl" in listing
    assert "2 entries" in listing
    assert "\x1b" not in listing
    assert cli("cache", "clear", "tabel", "--dir", root).returncode == 2
    cleared = cli("cache", "clear", "--dir", root)
    assert "Removed 1 entry" in cleared.stdout
    assert "in use" in cleared.stderr
    (left,) = json.loads(cli("cache", "list", "--dir", root, "--json").stdout)
    assert left["about"] == held.files[0]
    assert entries(root) == ["my-results", left["name"]]


SAMPLES = Path(__file__).parent / "samples"


def test_entries_of_version_1_are_read(tmp_path, cache_folder, shard):
    """Each sample was made from other data than its stand-in here, so it must have been read."""

    def open_all():
        return (
            datasets.TableDataset(tmp_path / "a.jsonl"),
            datasets.TokenDataset(tmp_path / "a.bin", dtype="uint8", separator=0),
            datasets.TarDataset(tmp_path / "a.tar"),
        )

    jsonl(tmp_path / "a.jsonl", 0)
    (tmp_path / "a.bin").write_bytes(bytes(5))
    shard(tmp_path / "a.tar", {"new.npy": np.arange(3)})
    open_all()
    for name in entries(cache_folder):
        shutil.rmtree(cache_folder / name)
        shutil.copytree(SAMPLES / f"{name.partition('-')[0]}-v1", cache_folder / name)
    table, tokens, tar = open_all()
    assert table[0]["messages"].tolist() == [{"role": "user"}]
    assert tokens.lengths("data").tolist() == [2, 3]
    assert (tar[0].tag, tar[0]["npy"].tolist()) == ("old", [0, 1, 2])
