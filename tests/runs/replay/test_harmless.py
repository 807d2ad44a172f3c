"""A trial changes none of the user's files, and sees its own writes, on each kind of machine."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="plays other kinds of Linux")

OVERLAID = ["root", "user", "container", "root+on_overlays"]
GUARDED = ["user+no_overlay", "root+no_overlay+no_landlock"]
MUTE = "user+no_overlay+no_seccomp"
BARE = "user+no_overlay+no_seccomp+no_landlock"

PROGRAM = """
import os, shutil, subprocess, sys, tempfile
from pathlib import Path
from toolkit import runs
from toolkit.datasets import Loader, MapDataset

{before}
with runs.start({{}}, dir="run") as run:
{inside}
    for batch in Loader(MapDataset([{{"x": n}} for n in range(12)]), batch_size=4):
        run.log(loss=1.0)
        if 6 in batch["x"] and not os.getenv("MENDED"):
            raise ValueError("bad batch")
"""


class Machine:
    def __init__(self, kind, top):
        self.kind, self.top, self.folder = kind, top, top / "project"
        is_nested = "nested" in kind
        for folder in ("project", "project/disk" if is_nested else "mount", "volume", "temporary"):
            (top / folder).mkdir()
        if not is_nested:
            (self.folder / "disk").symlink_to("../mount")
        self.env = {"TMPDIR": str(top / "temporary"), "XDG_CACHE_HOME": str(top / "cache")}

    def python(self, *words, **env):
        launcher = [sys.executable, Path(__file__).with_name("machines.py"), self.kind, self.folder]
        env = {
            **os.environ,
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            **self.env,
            **env,
        }
        return subprocess.run([*launcher, *words], env=env, capture_output=True, text=True)

    def crash(self, inside="pass", before="", options=()):
        inside = textwrap.indent(textwrap.dedent(inside), "    ")
        source = PROGRAM.format(before=textwrap.dedent(before), inside=inside)
        (self.folder / "train.py").write_text(source)
        said = self.python(*options, "train.py").stderr
        assert "ValueError: bad batch" in said, said

    def files(self):
        """Folders only by name: a file that comes and goes in TMPDIR moves its time."""
        states = {path: path.lstat() for path in self.top.rglob("*") if path.parent.name != "work"}
        return {
            path: path.is_file() and (path.read_bytes(), state.st_mode, state.st_mtime_ns)
            for path, state in states.items()
        }

    def look(self, *words, **env):
        before = self.files()
        done = self.python("-m", "toolkit", *words, **env)
        assert self.files() == before
        return done

    def verdict(self, *options, **env):
        done = self.look("replay", "run", "--json", *options, **env)
        assert done.stdout, done.stderr
        found = json.loads(done.stdout)
        return found["tags"] or found["verdict"].replace("different", found["message"])


_playable = {}


@pytest.fixture
def top():
    """Short, for sockets, and not beside the other tests' folders, too many for an overlay."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture
def machine(request, top):
    if os.geteuid() != 0 and not request.param.startswith("user"):
        pytest.skip("needs root")
    machine = Machine(request.param, top)
    if request.param not in _playable:
        _playable[request.param] = not machine.python("-Sc", "pass").returncode
    if not _playable[request.param]:
        pytest.skip("this machine cannot play that one")
    if request.param in OVERLAID:  # Or a fault of this route would be hidden by the next.
        if subprocess.run(["unshare", "-Um", "true"]).returncode:
            pytest.skip("needs user namespaces")
        machine.env["TOOLKIT_CONFINEMENT"] = "overlay"
    return machine


def on(*kinds):
    return pytest.mark.parametrize("machine", kinds, indirect=True)


@on(*OVERLAID, "user+nested", *GUARDED, MUTE)
def test_each_trial_sees_its_own_writes_and_those_of_no_other(machine):
    before = """
        import logging
        shutil.rmtree("out", ignore_errors=True)
        Path("out/deep").mkdir(parents=True)
        Path("out/deep/early").write_text("early")
        log = open("out/log", "w")
        print("before", file=log, flush=True)
        with open("loads", "a") as file:
            file.write("x")
        print("loading", file=sys.stderr)
    """
    inside = """
        print("inside", file=log, flush=True)
        assert Path("out/log").read_text() == "before\\ninside\\n"
        assert sorted(map(str, Path("out").rglob("*"))) == ["out/deep", "out/deep/early", "out/log"]
        for folder in map(Path, [".", "out", "disk", run.dir, tempfile.gettempdir(), SHM]):
            with open(folder / "count", "a") as file:
                file.write("x")
            is_kept = run.replaying and folder.name != "out"
            assert (folder / "count").read_text() == "x" * (1 + is_kept), folder
        os.replace("out/deep", "out/moved")
        assert Path("out/moved/early").read_text() == "early" and not Path("out/deep").exists()
        if run.replaying:
            assert os.getuid() == os.stat("train.py").st_uid == int(Path("uid").read_text())
            os.rename("old/kept", "old/renamed")
            assert os.listdir("old") == ["renamed"]
            assert [entry.path for entry in os.scandir("old/renamed")] == ["old/renamed/model"]
            os.chmod("train.py", 0o600)
            os.utime("loads", (1, 1))
            os.truncate("link", 2)
            assert Path("loads").stat().st_mtime == 1 and Path("uid").stat().st_size == 2
            os.replace(tempfile.mkstemp()[1], "uid")
            assert Path("link").read_text() == ""
            os.remove("count")
            assert "count" not in os.listdir() and not os.path.exists("count")
            os.chdir("out/moved")
            assert Path.cwd() == run.dir.parent / "out/moved" and Path("../log").exists()
        else:
            Path("old/kept").mkdir(parents=True)
            Path("old/kept/model").write_text("trained")
            Path("uid").write_text(f"{os.getuid()}   ")
            os.symlink("uid", "link")
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        os.chmod(shm, 0o777)
        if machine.kind.startswith("user") and os.geteuid() == 0:
            os.chown(shm, 4242, 4242)
        machine.crash(inside, f"{before}\n        SHM = {shm!r}")
        if machine.kind in ("user", "container", GUARDED[0]):  # With forks of a fork.
            assert machine.verdict("--isolate") == ["seq-6"]
        else:
            assert machine.verdict("--last=1", MENDED="1") == "gone"  # By two routes.
        assert Path(shm, "count").read_text() == "x"


RANKS = """
import os
from toolkit._confinement import fork_branch, join_branch

(branched, tell), (joined, answer) = os.pipe(), os.pipe()
if os.fork() == 0:
    os.read(branched, 1)
    join_branch()
    open("second", "w").write(open("first").read() + " and 1")
    os._exit(0 * os.write(answer, b"!"))
os.close(answer)
if fork_branch() == 0:
    open("first", "w").write("rank 0")
    os.write(tell, b"!"), os.read(joined, 1)
    print(open("second").read(), flush=True)
    os._exit(0)
os.wait(), os.wait()
"""


@on("user", "container", GUARDED[0])
def test_ranks_that_are_forks_of_different_servers_share_their_writes(machine):
    start = f"""
    import os, pathlib, sys
    from toolkit._confinement import Confinement
    with Confinement(pathlib.Path()) as confinement:
        confinement.start([sys.executable, "-c", {RANKS!r}], env=os.environ).wait()
    """
    done = machine.python("-c", textwrap.dedent(start))
    assert done.stdout == "rank 0 and 1\n", done.stderr
    assert not (machine.folder / "second").exists()


@on("root", "user", *GUARDED)
def test_native_code_and_other_programs_write_to_the_trials_own_files(machine):
    machine.crash(
        """
        import ctypes, h5py, multiprocessing, sqlite3
        word = str(run.replaying)
        Path("out").mkdir(exist_ok=True)
        with h5py.File("out/w.h5", "a") as file:
            file[word] = 1
        with h5py.File("out/w.h5") as file:
            assert len(file) == 1 + run.replaying
        with sqlite3.connect("out/db") as base:
            base.execute(f"create table t{word} (x)")
        shell = f"cd out; echo {word} > shell; echo > {word}; mv {word} moved; cat shell"
        assert subprocess.check_output(shell, shell=True, text=True) == f"{word}\\n"
        assert Path("out/shell").read_text() == f"{word}\\n" and not Path("out", word).exists()
        subprocess.run([sys.executable, "-c", f"import os; os.makedirs('out/{word}/b')"])
        subprocess.run(["mkdir", f"out/{word}/c"])
        assert sorted(os.listdir(f"out/{word}")) == ["b", "c"]
        with multiprocessing.Manager() as manager:
            assert list(manager.list([1])) == [1]
        if run.replaying:
            assert ctypes.CDLL(None).unlink(b"out/shell") == 0 and not Path("out/shell").exists()
        """
    )
    assert machine.verdict() == "reproduced"


@on("user", "user+no_overlay")
def test_a_file_that_is_mapped_before_the_run_starts_is_each_trials_own(machine):
    before = """
        import numpy as np
        counter = np.memmap("counter", mode="r+" if os.path.exists("counter") else "w+", shape=1)
    """
    machine.crash("counter += 1; assert counter[0] == 1 + run.replaying", before)
    assert machine.verdict("--last=1", MENDED="1") == "gone"  # By two routes.


@on(MUTE)
def test_torch_and_h5py_save_where_only_python_can_be_redirected(machine):
    pytest.importorskip("torch")
    pytest.importorskip("safetensors")
    machine.crash(
        """
        import h5py, torch
        from safetensors.torch import load_file, save_file
        value = torch.tensor([run.replaying])
        torch.save(value, "model.pt")
        save_file({"w": value}, "model.safetensors")
        with h5py.File("w.h5", "w") as file:
            file["w"] = value.numpy()
        with h5py.File("w.h5") as file:
            saved = [torch.load("model.pt"), load_file("model.safetensors")["w"], file["w"]]
            assert [bool(one[0]) for one in saved] == [run.replaying] * 3
        """
    )
    assert machine.verdict() == "reproduced"


@on(*GUARDED, MUTE)
def test_a_denied_write_gives_no_verdict_even_if_the_program_ignores_it(machine):
    machine.crash(
        """
        os.system(f"ln -s train.py made{run.replaying} 2>/dev/null")
        if not os.path.exists(f"made{run.replaying}"):
            os.environ["MENDED"] = "1"
        """
    )
    done = machine.look("replay", "run")
    assert done.returncode == 2
    assert "made" in done.stderr
    assert "if not run.replaying" in done.stderr


@on(GUARDED[0])
def test_a_listing_that_would_lack_the_trials_own_files_gives_no_verdict(machine):
    machine.crash(
        """
        Path(f"made{run.replaying}").touch()
        if f"made{run.replaying}" not in subprocess.check_output(["ls", run.dir.parent], text=True):
            os.environ["MENDED"] = "1"
        """
    )
    done = machine.look("replay", "run")
    assert (done.returncode, "listing of" in done.stderr) == (2, True)


@on("user+nested")
def test_what_an_overlay_cannot_do_for_another_program_is_done_by_the_next_route(machine):
    """Beside a mount, each folder is a mount itself, and cannot be removed."""
    machine.crash(
        """
        os.system("rm -rf out")
        if os.path.exists("out"):
            os.environ["MENDED"] = "1"
        os.makedirs("out", exist_ok=True)
        """
    )
    assert machine.verdict() == "reproduced"


@on("user", "user+no_overlay")
def test_trials_share_one_start_though_it_has_opened_a_table_and_a_log(machine):
    pytest.importorskip("pyarrow")
    (machine.folder / "rows.csv").write_text("x\n1\n2\n")
    before = """
        import logging
        from toolkit.datasets import TableDataset
        logging.basicConfig(filename="log")
        table, start = TableDataset("rows.csv"), os.getpid()
    """
    machine.crash("assert table[1]['x'] == 2 and run.replaying == (os.getpid() != start)", before)
    assert machine.verdict() == "reproduced"


@on("user")
def test_files_of_another_group_and_a_run_of_another_user_are_no_obstacle(machine):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    machine.crash("Path('model').write_text(str(run.replaying)); (run.dir / 'note').touch()")
    del machine.env["TOOLKIT_CONFINEMENT"]
    machine.kind = "user+keeps_owners"
    os.chown(machine.folder / "model", -1, 77)
    assert machine.verdict() == "reproduced"
    for path in [machine.folder / "run", *(machine.folder / "run").rglob("*")]:
        os.chown(path, 77, 77)
    assert machine.verdict() == "reproduced"


@on(BARE)
def test_where_the_kernel_cannot_help_a_trial_is_refused_with_a_way_on(machine):
    machine.crash("Path('model').write_text(str(run.replaying))")
    done = machine.look("replay", "run")
    assert done.returncode == 2
    assert "TOOLKIT_CONFINEMENT=unguarded" in done.stderr
    assert machine.verdict(TOOLKIT_CONFINEMENT="unguarded") == "reproduced"


@on("user", "user+no_overlay")
def test_a_file_that_the_run_could_not_write_cannot_be_written_in_a_trial(machine):
    (machine.folder / "locked").touch(0o444)
    source = PROGRAM.format(before="", inside="    open('locked', 'w')")
    (machine.folder / "train.py").write_text(source)
    assert "PermissionError" in machine.python("train.py").stderr
    assert machine.verdict() == "reproduced"


@on("user", "user+no_overlay")
def test_a_python_that_ignores_its_environment_is_confined_too(machine):
    early = "Path('early').write_text(str(os.getpid()))"
    machine.crash("Path('late').write_text(str(os.getpid()))", early, options=["-E", "-B"])
    assert machine.verdict() == "reproduced"


@on("user")
def test_a_trial_reaches_a_server_through_its_socket_and_keeps_a_sitecustomize(machine):
    (machine.folder / "sitecustomize.py").write_text("import sys; sys.is_customized = True")
    machine.env["PYTHONPATH"] = str(machine.folder)
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/server")
        server.listen()
        os.chmod(folder, 0o755)
        os.chmod(address, 0o777)
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"
        machine.crash(f"{connect}; sys.is_customized")
        assert machine.verdict() == "reproduced"


def test_a_trial_does_not_see_the_checkpoints_after_its_start(cli, python, write, contents):
    write(
        "train.py",
        """
        import os
        from toolkit import runs
        from toolkit.datasets import Loader, MapDataset

        with runs.start({}, dir="run") as run:
            print("found", sorted(os.listdir("run/checkpoints")), run.dir.name)
            for batch in Loader(MapDataset([{"x": n} for n in range(3)]), batch_size=1):
                run.log(loss=float("nan") if batch.index == 1 else 1.0)
                with run.checkpoint():
                    pass
        """,
    )
    python("train.py")
    before = contents("run")
    assert "found ['000001'] run" in cli("replay", "run").stdout
    assert contents("run") == before


def test_a_configs_top_level_is_confined_too(cli, world, tmp_path):
    config = world("run.log(loss=1.0); assert batch.index < 2")
    config.write_text(f"import shutil; shutil.rmtree('out', True)\n{config.read_text()}")
    cli("run", "world.py", "--dir", "run")
    shutil.copytree(tmp_path / "run", tmp_path / "out")
    for command, status in {
        "replay run": 1,
        "data show run --step 1": 0,
        "data show run loader --tag seq-1": 0,
        "data check run": 0,
        "data info run": 0,
        "data stats run": 0,
        "resume run --skip unknown": 2,
    }.items():
        done = cli(*command.split())
        assert done.returncode == status, done.stderr
        assert (tmp_path / "out/run.json").exists(), command


@on("user", "user+no_overlay")
def test_a_program_that_begins_by_clearing_the_runs_folder_is_replayed(machine):
    machine.crash(before="shutil.rmtree('run', ignore_errors=True)")
    assert machine.verdict() == "reproduced"
