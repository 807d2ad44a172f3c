import http.server
import json
import math
import os
import signal
import socket
import struct
import threading

import pytest

from toolkit import ToolkitError, registry, runs
from toolkit._errors import ResumeRefusedError

SECRET = "sk-4f9d2c71b8e05a36d1c7"
CONFIG = """
import json, os, signal
from toolkit import params, registry, runs
from toolkit.datasets import DummyDataset, Loader

@registry.TRACKERS.register("diary")
class Diary(runs.Tracker):
    def start(self, run):
        self.path = run.dir / "diary"
        self.write("start", run.id, run.step, run.settings["rate"])

    def log(self, rows):
        for row in rows:
            self.write("row", row.step)

    def finish(self, status, report):
        self.write("finish", status)

    def write(self, *words):
        with self.path.open("a") as file:
            print(json.dumps(words), file=file)

def train(rate: float = 0.5, api_key: str = "", workers: int = 0):
    run = runs.current()
    data = DummyDataset(input_dim=2, output_dim=2, num_seqs=6)
    for _ in Loader(data, batch_size=1, num_workers=workers):
        run.log(loss=rate * (run.step + 1), **{"top@1": 1, "top#1": 2})
        if run.step == 3:
            with run.checkpoint():
                pass
        if how := os.getenv(f"AT_{run.step}"):
            if how == "raise":
                raise ValueError(f"refused {api_key}")
            os.kill(os.getpid(), getattr(signal, how))

def config():
    return params.of(train)
"""


@pytest.fixture(autouse=True)
def _local_only(monkeypatch, tmp_path, write):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        **{f"WANDB_{kind}_DIR": f"{tmp_path}/wandb" for kind in ("CONFIG", "CACHE", "DATA")},
        "TOOLKIT_TRACKER_WAIT": "200",
    }.items():
        monkeypatch.setenv(name, value)
    write("job.py", CONFIG)


@pytest.fixture
def register():
    """Make a class the tracker `mine`."""
    yield lambda kind: registry.TRACKERS.register("mine", kind, force_overwrite=True)
    registry.TRACKERS.pop("mine", None)


@pytest.fixture
def start(tmp_path):
    return lambda **options: runs.start(
        {"rate": 0.5, "api_key": SECRET}, dir=tmp_path / "run", **{"trackers": ["mine"], **options}
    )


@pytest.fixture
def diary(tmp_path):
    return lambda run: list(map(json.loads, (tmp_path / run / "diary").read_text().splitlines()))


def recorder(heard):
    class Recorder(runs.Tracker):
        def start(self, run):
            heard.append(run)

        def log(self, rows):
            heard.extend((row.step, row.values) for row in rows)

        def finish(self, status, report):
            heard.append((status, report))

    return Recorder


def test_a_tracker_gets_settings_rows_status_and_report_but_no_secret(register, start):
    heard = []
    register(recorder(heard))

    def crash():
        with start() as run:
            run.log(loss=2.0)
            run.log(step=7, loss=math.inf, tokens=3)
            raise ValueError(f"refused {SECRET}")

    with pytest.raises(ValueError, match="refused"):
        crash()
    tracked, *rows, (status, report) = heard
    assert tracked.settings == {"rate": 0.5, "api_key": "<hidden>"}
    assert rows == [(1, {"loss": 2.0}), (7, {"loss": math.inf, "tokens": 3})]
    assert status == "crashed"
    assert "ValueError: refused" in report
    assert SECRET not in report


def test_a_tracker_that_hangs_holds_up_nothing_and_a_resume_sends_what_it_lacks(
    register, start, monkeypatch, caplog
):
    released, heard = threading.Event(), []

    class Hanging(runs.Tracker):
        def log(self, rows):
            released.wait()

    register(Hanging)
    monkeypatch.setenv("TOOLKIT_TRACKER_WAIT", "0")
    with start() as run:
        for step in range(2500):
            run.log(loss=step)
        with run.checkpoint():
            pass
        run.log(loss=-1)
    released.set()
    assert "'mine' did not get the whole run" in caplog.text
    register(recorder(heard))
    monkeypatch.setenv("TOOLKIT_TRACKER_WAIT", "200")
    with start(resume=True) as run:
        run.log(loss=2500)
    assert heard[1:] == [*((n + 1, {"loss": n}) for n in range(2501)), ("done", None)]


def test_rows_that_were_only_queued_are_sent_again_unless_the_upload_ended(register, start):
    heard = []

    class Queueing(recorder(heard)):
        queues_rows = True

        def finish(self, status, report):
            if len(heard) < 3:
                raise ConnectionError("down")

    register(Queueing)
    for loss in (1, 2, 3):
        with start(resume=True) as run:
            run.log(loss=loss)
            with run.checkpoint():
                pass
    assert [row[1]["loss"] for row in heard if type(row) is tuple] == [1, 1, 2, 3]


def test_a_resume_tells_a_tracker_nothing_until_its_first_row(register, start):
    made = []
    register(type("Counted", (runs.Tracker,), {"__init__": lambda self: made.append(self)}))
    with start() as run, run.checkpoint():
        pass
    with pytest.raises(ResumeRefusedError), start(resume=True):
        raise ResumeRefusedError("Not exact.")
    with start(resume=True) as run:
        assert len(made) == 1
        run.log(loss=1)
        assert len(made) == 2


@pytest.mark.parametrize("method", ["start", "log"])
def test_a_call_that_fails_is_made_again_and_no_row_is_lost(register, start, method):
    failed, heard = threading.Event(), []
    working = recorder(heard)

    def fails_once(self, argument):
        if not failed.is_set():
            failed.set()
            raise ConnectionError("down")
        getattr(working, method)(self, argument)

    register(type("Flaky", (working,), {method: fails_once}))
    with start() as run:
        run.log(loss=1)
        failed.wait()
        run.log(loss=2)
    assert heard[1:] == [(1, {"loss": 1}), (2, {"loss": 2}), ("done", None)]


@pytest.mark.parametrize("method", ["__init__", "start", "log", "finish"])
def test_a_broken_tracker_is_only_a_warning(register, start, tmp_path, caplog, method):
    def broken(*_):
        raise RuntimeError(f"no access with {SECRET}")

    register(type("Broken", (runs.Tracker,), {method: broken}))
    with start() as run:
        run.log(loss=1)
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "done"
    assert "RuntimeError: no access with <hidden>" in caplog.text


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("mlfow", runs.Tracker, "'mlflow'"),
        ("mine", dict, "subclass of runs.Tracker"),
        ("mine", type("T", (runs.Tracker,), {"requires": ("absent",)}), "pip install absent"),
    ],
)
def test_a_tracker_that_cannot_work_is_refused_before_a_folder_is_made(
    register, start, tmp_path, name, kind, message
):
    register(kind)
    with pytest.raises(ToolkitError, match=message), start(trackers=[name]):
        pass
    assert not (tmp_path / "run").exists()


def test_a_configs_own_tracker_follows_a_stop_and_a_resume_but_not_a_replay(cli, diary):
    cli("run", "job.py", "workers=2", "--dir", "run", env={"AT_2": "raise"})
    cli("resume", "run", "--tracker", "diary", env={"AT_4": "SIGTERM"})
    (_, tracked, _, _), *_, last = first = diary("run")
    assert last == ["finish", "stopped"]
    cli("resume", "run", "rate=2", env={"AT_6": "raise"})
    (_, again, step, rate), *rest = diary("run")[len(first) :]
    assert (again, rate) == (tracked, 2)
    assert rest == [*(["row", n] for n in range(step + 1, 7)), ["finish", "crashed"]]
    before = diary("run")
    assert "same failure" in cli("replay", "run", env={"AT_6": "raise"}).stdout
    assert diary("run") == before


def test_a_sweep_takes_a_configs_own_tracker(cli, diary):
    pytest.importorskip("submitit")
    assert cli("sweep", "job.py", "rate=3", "--tracker", "diary", "--dir", "all").returncode == 0
    assert diary("all/1")[-2:] == [["row", 6], ["finish", "done"]]


def tensorboard_events(path):
    from tensorboardX.proto.event_pb2 import Event

    data = path.read_bytes()
    while data:
        end = 12 + struct.unpack_from("<Q", data)[0]
        yield Event.FromString(data[12:end])
        data = data[end + 4 :]


def test_tensorboard_has_every_step_before_a_checkpoint_after_a_kill(cli, command, tmp_path):
    pytest.importorskip("tensorboardX")

    def losses(events):
        values = ((event.step, value) for event in events for value in event.summary.value)
        return [(step, value.simple_value) for step, value in values if value.tag == "loss"]

    killed = cli(
        "run", "job.py", "--dir", "run", "--tracker", "tensorboard", env={"AT_3": "SIGKILL"}
    )
    assert killed.returncode == -signal.SIGKILL
    (first,) = (tmp_path / "run/tensorboard").iterdir()
    assert losses(tensorboard_events(first)) == [(1, 0.5), (2, 1.0), (3, 1.5)]
    command("resume", "run", AT_5="raise")
    _, second = sorted(first.parent.iterdir())
    events = list(tensorboard_events(second))
    assert losses(events) == [(4, 2.0), (5, 2.5)]
    assert [event.step for event in events if event.HasField("session_log")] == [4]
    for expected in (b"api_key", b"crashed", b"ValueError: refused"):
        assert expected in second.read_bytes()


def test_a_resume_at_step_0_does_not_purge_that_step_from_tensorboard(start, tmp_path):
    pytest.importorskip("tensorboardX")
    for step in (0, 1):
        with start(trackers=["tensorboard"], resume=True) as run:
            run.log(step=step, loss=1)
            with run.checkpoint():
                pass
    events = (
        e for path in sorted(tmp_path.glob("run/*/events*")) for e in tensorboard_events(path)
    )
    assert [event.step for event in events if event.HasField("session_log")] == [0, 1]


def test_tensorboard_takes_a_setting_that_no_float_holds(tmp_path, capfd):
    pytest.importorskip("tensorboardX")
    with runs.start({"seed": 2**70 + 1}, dir=tmp_path / "run", trackers=["tensorboard"]):
        pass
    assert capfd.readouterr().err == ""
    assert b"%d" % (2**70 + 1) in next(tmp_path.glob("run/*/events*")).read_bytes()


def test_tensorboard_takes_a_nan_quietly(start, tmp_path, capfd, caplog):
    pytest.importorskip("tensorboardX")
    with start(trackers=["tensorboard"]) as run:
        run.log(loss=float("nan"))
        run.log(loss=1)
    events = tensorboard_events(next(tmp_path.glob("run/*/events*")))
    values = (value for event in events for value in event.summary.value)
    assert [str(value.simple_value) for value in values if value.tag == "loss"] == ["nan", "1.0"]
    assert "input tensor" not in capfd.readouterr().err + caplog.text


def test_mlflow_has_one_run_through_a_kill_and_a_resume(cli, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "speech")
    key = f"api_key={SECRET}"
    cli("run", "job.py", key, "--dir", "run", "--tracker", "mlflow", env={"AT_3": "SIGKILL"})
    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    experiment = client.get_experiment_by_name("speech").experiment_id
    assert [run.data.tags["toolkit.status"] for run in client.search_runs([experiment])] == ["died"]
    cli("resume", "run", key, "rate=2", "workers=1", env={"AT_5": "raise"})
    (run,) = client.search_runs([experiment])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted({(m.step, m.value) for m in history}) == list(enumerate([0.5, 1, 1.5, 8, 10], 1))
    assert sorted(v for name, v in run.data.metrics.items() if name.startswith("top_1")) == [1, 2]
    assert (run.data.params["rate"], run.data.tags["resumed.rate"]) == ("0.5", "2.0")
    assert run.data.params["api_key"] == "<hidden>"
    assert (run.info.run_name, run.info.status) == ("run", "FAILED")
    report = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/crash.txt")
    assert "ValueError: refused <hidden>" in report


def test_a_run_is_done_although_mlflows_server_is_down(start, monkeypatch, capfd, caplog):
    pytest.importorskip("mlflow")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with start(trackers=["mlflow"]) as run:
            run.log(loss=1)
    assert runs.load(run.dir).status == "done"
    told = capfd.readouterr().err + caplog.text
    assert "'mlflow' did not get the whole run" in told
    assert "Connection refused" in told


class Azure(http.server.BaseHTTPRequestHandler):
    """An MLflow server whose ids are GUIDs, and which refuses long settings and some metrics."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        items = [*asked.get("params", ()), *asked.get("metrics", ())]
        info = {"run_id": "00000000-0000-0000-0000-000000000001", "experiment_id": "0"}
        status, reply = 200, {} if "search" in self.path else {"run": {"info": info}}
        if any(len(str(item["value"])) > 500 or item["key"] == "extra" for item in items):
            status, reply = 400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "Limit"}
        else:
            self.server.taken += [(item["key"], item["value"]) for item in items]
            self.server.taken += ["created"] * self.path.endswith("/create")
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def test_mlflow_gets_all_that_its_server_takes_in_one_run(tmp_path, monkeypatch, capfd):
    pytest.importorskip("mlflow")
    with http.server.HTTPServer(("127.0.0.1", 0), Azure) as server:
        server.taken = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        for loss in (1, 2):
            settings = {"prompt": "a " * 300, "rate": 0.5}
            with runs.start(settings, dir=tmp_path / "r", resume=True, trackers=["mlflow"]) as run:
                run.log(loss=loss, extra=0)
                with run.checkpoint():
                    pass
        server.shutdown()
    assert server.taken == ["created", ("rate", "0.5"), ("loss", 1), ("rate", "0.5"), ("loss", 2)]
    assert "MLflow refuses the params prompt" in capfd.readouterr().err


def wandb_records(path):
    """The file is a LevelDB log. So short a one has no record that is split between blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        end = 7 + struct.unpack_from("<H", data, 4)[0]
        yield Record.FromString(data[7:end])
        data = data[end:]


def test_wandb_has_one_run_through_a_crash_and_a_resume(cli, tmp_path):
    pytest.importorskip("wandb")

    def values(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    key = f"api_key={SECRET}"
    cli("run", "job.py", key, "--dir", "run", "--tracker", "wandb", env={"AT_4": "raise"})
    assert cli("resume", "run", key, "rate=2").returncode == 0
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    told = []
    for file in files:
        assert SECRET.encode() not in file.read_bytes()
        records = list(wandb_records(file))
        rows = [values(record.history.item) for record in records if record.HasField("history")]
        settings = values(item for record in records for item in record.config.update)
        (code,) = [record.exit.exit_code for record in records if record.HasField("exit")]
        told.append((settings["rate"], [(row["step"], row["loss"]) for row in rows], code))
    assert told == [
        (0.5, [(1, 0.5), (2, 1), (3, 1.5), (4, 2)], 1),
        (2, [(4, 8), (5, 10), (6, 12)], 0),
    ]
    assert "ValueError: refused" in (files[0].parent / "files/crash.txt").read_text()
