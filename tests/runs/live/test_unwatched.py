"""Training state never starts again unnoticed, and a changed setting wins over a saved one."""

import contextlib
import copy
import gc
import os
import runpy
import shutil
import warnings
from pathlib import Path

import pytest

from toolkit import ToolkitError, runs
from toolkit.datasets import Loader, MapDataset

torch = pytest.importorskip("torch")
schedules = torch.optim.lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Parts:
    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.schedule = schedules.StepLR(self.optimizer, 2, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=4)

    def named(self, *left_out):
        return {k: v for k, v in vars(self).items() if k not in (*left_out, "teacher")}

    def step(self):
        x = torch.randn(2)
        self.optimizer.zero_grad()
        self.scaler.scale((self.model(x) - 2 * self.teacher(x)).square().sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.5)

    def result(self):
        return repr([part.state_dict() for part in self.named().values()])


def train(folder, *, restore, save=None, crash=False, parts=None):
    with runs.start({}, dir=folder, resume=True, seed=0) as run:
        parts = parts or Parts()
        restore(run, parts)
        for batch in Loader(MapDataset([{"x": 0}] * 6), batch_size=1):
            parts.step()
            run.log(rate=parts.optimizer.param_groups[0]["lr"])
            if batch.index == 2:
                with run.checkpoint() as files:
                    if save:
                        save(files, parts)
                if crash:
                    raise Crash
    return parts.result()


def watching(*left_out):
    return lambda run, parts: run.watch(**parts.named(*left_out))


def saving(files, parts):
    torch.save({name: part.state_dict() for name, part in parts.named().items()}, files / "all.pt")


def loading(*left_out):
    def restore(run, parts):
        if run.last_checkpoint:
            saved = torch.load(run.last_checkpoint / "all.pt")
            for name, part in parts.named(*left_out).items():
                part.load_state_dict(saved[name])

    return restore


@pytest.mark.parametrize("forgotten", ["model", "average", "optimizer", "schedule", "scaler"])
def test_what_is_not_watched_is_told_of_then_refused_and_exact_once_it_is_watched(forgotten):
    expected = train("whole", restore=watching())
    line = rf"run.watch\({forgotten.replace('average', 'other_model')}=\.\.\.\)"
    with pytest.warns(UserWarning, match=line) as told, pytest.raises(Crash):
        train("cut", restore=watching(forgotten), crash=True)
    assert len(told) == 1
    with pytest.raises(ToolkitError, match=line):
        train("cut", restore=watching(forgotten))
    assert train("cut", restore=watching()) == expected


@pytest.mark.parametrize("freezes", [False, True])
def test_objects_that_are_older_than_the_run_are_seen_too(freezes):
    def older():
        parts = Parts()
        if freezes:
            gc.collect()
            gc.freeze()
        return parts

    with pytest.warns(UserWarning, match="StepLR"), pytest.raises(Crash):
        train("cut", restore=watching("schedule"), crash=True, parts=older())
    with pytest.raises(ToolkitError, match="StepLR"):
        train("cut", restore=watching("schedule"), parts=older())


@pytest.mark.filterwarnings("error")
def test_a_program_that_saves_and_loads_by_hand_is_neither_warned_nor_refused():
    expected = train("whole", restore=loading(), save=saving)
    with pytest.raises(Crash):
        train("cut", restore=loading(), save=saving, crash=True)
    assert sorted(os.listdir("cut/checkpoints/000001")) == [".toolkit.json", "all.pt"]
    assert train("cut", restore=loading(), save=saving) == expected


@pytest.mark.parametrize("forgotten", ["model", "optimizer", "schedule", "scaler"])
def test_what_is_saved_by_hand_and_not_loaded_is_refused(forgotten):
    with pytest.raises(Crash):
        train("cut", restore=loading(), save=saving, crash=True)
    with pytest.raises(ToolkitError, match=f"the {forgotten} .* would start afresh"):
        train("cut", restore=loading(forgotten), save=saving)


@pytest.mark.filterwarnings("error")
def test_one_watched_object_may_hold_all_the_others():
    class Everything:
        def __init__(self, parts):
            self.parts = parts.named()

        def state_dict(self):
            return {name: copy.deepcopy(part.state_dict()) for name, part in self.parts.items()}

        def load_state_dict(self, state):
            for name, part in self.parts.items():
                part.load_state_dict(state[name])

    def restore(run, parts):
        run.watch(everything=Everything(parts))

    with pytest.raises(Crash):
        train("cut", restore=restore, crash=True)
    assert train("cut", restore=restore) == train("whole", restore=restore)


@pytest.mark.filterwarnings("ignore:.*is not watched")
@pytest.mark.parametrize("forgotten", ["optimizer", "weights"])
def test_a_rate_that_is_lowered_by_hand_and_a_bare_tensor_do_not_start_afresh(forgotten):
    def descend(folder, steps, *left_out):
        with runs.start({}, dir=folder, resume=True) as run:
            weight = torch.ones(1, requires_grad=True)
            optimizer = torch.optim.SGD([weight], 0.25)
            makers = {
                "optimizer": lambda: optimizer,
                "weights": lambda: torch.nn.ParameterList([weight]),
            }
            run.watch(**{name: make() for name, make in makers.items() if name not in left_out})
            while run.step < steps:
                optimizer.zero_grad()
                weight.square().backward()
                optimizer.step()
                optimizer.param_groups[0]["lr"] /= 2
                run.log()
            run.checkpoint()
        return weight.item()

    descend("cut", 2, forgotten)
    with pytest.raises(ToolkitError, match=rf"run.watch\({forgotten}=(optimizer|torch)"):
        descend("cut", 4, forgotten)
    assert descend("cut", 4) == descend("whole", 4)


@pytest.mark.filterwarnings("ignore:.*starts afresh")
def test_a_renamed_object_is_refused_with_its_old_name():
    with pytest.raises(Crash):
        train("cut", restore=watching(), crash=True)
    with pytest.raises(ToolkitError, match=r"'net'.*run.watch\(model=\.\.\.\)"):
        train("cut", restore=lambda run, p: run.watch(net=p.model, **p.named("model")))


@pytest.mark.parametrize("watches_optimizer", [True, False])
def test_gradients_are_saved_only_in_the_middle_of_an_accumulation(watches_optimizer):
    def accumulate(folder, crash_at=None):
        with contextlib.suppress(Crash), runs.start({}, dir=folder, resume=True) as run:
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            run.watch(model=model, **({"optimizer": optimizer} if watches_optimizer else {}))
            optimizer.zero_grad()
            for batch in Loader(MapDataset([{"x": 0}] * 6), batch_size=1):
                if batch.index % 3 == 0:
                    optimizer.zero_grad()
                model(torch.randn(1)).square().backward()
                if batch.index % 3 == 2:
                    optimizer.step()
                run.checkpoint(keep=9)
                if batch.index == crash_at:
                    raise Crash
        return model.weight.item()

    accumulate("cut", crash_at=3)
    accumulate("cut", crash_at=4)
    assert accumulate("cut") == accumulate("whole")
    saved = Path("whole/checkpoints").glob("*/watched/*gradients*")
    assert sorted(int(file.parents[1].name) for file in saved) == [1, 2, 4, 5]


def test_observing_breaks_no_graph_and_compiles_nothing_again(monkeypatch):
    monkeypatch.setenv("GAIN", "2")
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with runs.start({}, dir="run") as run:
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.watch(model=model, optimizer=optimizer)
        forward = torch.compile(
            lambda x: torch.nn.Sequential(torch.nn.ReLU())(model(x) * int(os.environ["GAIN"])),
            backend=backend,
            fullgraph=True,
        )
        step, counts = torch.compile(optimizer.step, backend=backend), []
        for _ in range(4):
            forward(torch.ones(2)).sum().backward()
            step()
            run.log(loss=1.0)
            counts.append(len(graphs))
    assert counts[1:] == counts[:-1]


# Settings.

SCHEDULES = {
    "none": lambda optimizer, length: None,
    "step": lambda optimizer, length: schedules.StepLR(optimizer, length // 5),
    "cosine": lambda optimizer, length: schedules.CosineAnnealingLR(optimizer, length, 0.01),
    "lambda": lambda optimizer, length: schedules.LambdaLR(optimizer, lambda n: n / length),
    "one cycle": lambda optimizer, length: schedules.OneCycleLR(
        optimizer, optimizer.defaults["lr"], length
    ),
    "sequence": lambda optimizer, length: schedules.SequentialLR(
        optimizer,
        [schedules.LinearLR(optimizer, 0.1, 1, 2), schedules.CosineAnnealingLR(optimizer, length)],
        [2],
    ),
}


def settings_until(folder, last, kind, how, *, lr=0.1, length=10, decay=0.0, beta=0.99):
    """Return the settings that each step of this attempt had."""
    found = []
    with runs.start({}, dir=folder, resume=True) as run:
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, beta), weight_decay=decay)
        if how == "late":
            run.watch(model=model, optimizer=optimizer)
        parts = {"model": model, "optimizer": optimizer}
        if schedule := SCHEDULES[kind](optimizer, length):
            parts["schedule"] = schedule
        by_hand = {name: parts.pop(name) for name in [*parts] if how in ("by hand", name)}
        run.watch(**parts)
        if by_hand and run.last_checkpoint:
            for name, state in torch.load(run.last_checkpoint / "all.pt").items():
                by_hand[name].load_state_dict(state)
        while run.step < last:
            model(torch.ones(1)).backward()
            optimizer.step()
            group = optimizer.param_groups[0]
            found += [group["lr"], group["weight_decay"], *group["betas"]]
            if schedule:
                schedule.step()
            run.log()
        with run.checkpoint() as files:
            if by_hand:
                torch.save({n: part.state_dict() for n, part in by_hand.items()}, files / "all.pt")
    return found


def settings_at(step, kind, *, lr=0.1, length=10, decay=0.0, beta=0.99):
    """Return those that PyTorch alone gives."""
    optimizer = torch.optim.AdamW([torch.ones(1)], lr, (0.9, beta), weight_decay=decay)
    schedule = SCHEDULES[kind](optimizer, length)
    for _ in range(step - 1 if schedule else 0):
        schedule.step()
    group = optimizer.param_groups[0]
    return [group["lr"], group["weight_decay"], *group["betas"]]


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, "late") for kind in SCHEDULES),
        *((kind, how) for kind in ("none", "one cycle") for how in ("at once", "by hand")),
        *(("lambda", how) for how in ("by hand", "optimizer", "schedule")),
    ],
)
def test_changed_settings_give_what_a_run_with_them_has_at_those_steps(kind, how):
    changes = [{}, {"lr": 0.5}, {"lr": 0.5}, {"length": 20, "decay": 0.25, "beta": 0.5}, {}]
    settings_until("cut", 3, kind, how)
    for step, change in enumerate(changes, start=4):
        expected = settings_at(step, kind, **change)
        assert settings_until("cut", step, kind, how, **change) == pytest.approx(expected), change


def test_a_new_base_rate_keeps_what_a_plateau_has_taken_off():
    def rate_after_resume(lr, patience):
        with runs.start({}, dir="run", resume=True) as run:
            optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr)
            schedule = schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)
            run.watch(optimizer=optimizer, schedule=schedule)
            rate = optimizer.param_groups[0]["lr"]
            schedule.step(1.0)
            schedule.step(1.0)
            run.checkpoint()
        return rate

    rates = [rate_after_resume(*given) for given in [(1.0, 0), (1.0, 9), (4.0, 9), (4.0, 9)]]
    assert rates == [1.0, 0.5, 2.0, 2.0]


def test_a_watched_schedule_sets_the_rate_of_an_optimizer_without_state():
    def rates(folder, last):
        with (
            runs.start({}, dir=folder, resume=True) as run,
            warnings.catch_warnings(action="error"),
        ):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            run.watch(model=model, schedule=(schedule := schedules.ExponentialLR(optimizer, 0.5)))
            for _ in range(run.step, last):
                optimizer.zero_grad()
                model(torch.ones(1)).backward()
                optimizer.step()
                schedule.step()
                run.log()
            run.checkpoint()
        return model.weight.item(), optimizer.param_groups[0]["lr"]

    rates("cut", 2)
    assert rates("cut", 4) == rates("whole", 4)


def test_a_schedule_that_cannot_reach_its_step_is_refused():
    settings_until("run", 8, "one cycle", "at once")
    with pytest.raises(ToolkitError, match=r"OneCycleLR cannot reach its step 8"):
        settings_until("run", 9, "one cycle", "at once", length=5)


def test_a_model_under_zero_3_is_refused_also_if_it_was_watched_before():
    with runs.start({}, dir="run") as run:
        run.watch(model=(model := torch.nn.Linear(1, 1)))
        model.weight.data, model.weight.ds_id = torch.zeros(0), 0
        with pytest.raises(ToolkitError, match=r"engine\.save_checkpoint"):
            run.checkpoint()
    assert os.listdir("run/checkpoints") == []


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("change", [{}, {"lr": 0.5}, {"length": 20}])
def test_a_stored_run_goes_on_with_its_own_numbers_or_with_a_changed_setting(version, change):
    samples = Path(__file__).parents[1] / "samples/watched"
    train = runpy.run_path(samples / "sample.py")["train"]
    shutil.copytree(samples / version, "stored")
    rates, weight = train("stored", steps=6, **change)
    expected_rates, expected_weight = train("whole", steps=6, **change)
    assert rates == pytest.approx(expected_rates[3:])
    assert change or weight == pytest.approx(expected_weight)
