import json

import numpy as np
import pytest

from toolkit import runs
from toolkit.runs._store._spikes import find_spikes, loss_metric, spike_at


def descent(rng, n):
    start, end = rng.uniform(2, 11), rng.uniform(0.2, 1.5)
    return end + (start - end) * np.exp(-np.arange(n) / (n * rng.uniform(0.005, 0.1)))


def noisy(rng, n):
    return descent(rng, n) * rng.lognormal(0, rng.uniform(0.005, 0.2), n)


def plateau_first(rng, n):
    turn = (np.arange(n) - n * rng.uniform(0.1, 0.6)) / rng.uniform(3, 30)
    return (0.05 + 1.1 * (1 - np.tanh(turn / 2))) * rng.lognormal(0, 0.1, n)


def near_zero(rng, n):
    level = 1e-5 + 2 * np.exp(-np.arange(n) / (n / 40))
    return level * rng.lognormal(0, 1, n) + (rng.random(n) < 0.01) * rng.exponential(0.05, n)


def hinge(rng, n):
    return rng.binomial(16, 0.002 + np.exp(-np.arange(n) / (n / 30)) * 0.9) * rng.gamma(4, 0.02, n)


def swinging(rng, n):
    turns = np.cumsum(rng.uniform(0.5, 1.5, n)) / rng.uniform(3, 30)
    return 1.4 + 0.4 * np.sin(turns) + rng.normal(0, 0.03, n)


HEALTHY = {
    "noisy": noisy,
    "smooth": descent,
    "plateau first": plateau_first,
    "lognormal": lambda rng, n: descent(rng, n) * rng.lognormal(0, rng.uniform(0.3, 1.5), n),
    "gamma": lambda rng, n: descent(rng, n) * rng.gamma(rng.uniform(0.5, 8), 0.3, n),
    "pareto": lambda rng, n: descent(rng, n) * rng.pareto(3, n),
    "near zero": near_zero,
    "hinge": hinge,
    "negative": lambda rng, n: descent(rng, n) - 5 + rng.normal(0, rng.uniform(0.01, 0.5), n),
    "around zero": lambda rng, n: rng.laplace(0, 0.02, n),
    "steps down": lambda rng, n: noisy(rng, n) * rng.uniform(0.6, 0.95) ** (np.arange(n) * 4 // n),
    "swinging": swinging,
    "two kinds of batch": lambda rng, n: noisy(rng, n) * np.where(rng.random(n) < 0.3, 3, 1),
    "a rare kind of batch": lambda rng, n: noisy(rng, n) * np.where(rng.random(n) < 0.1, 2, 1),
    "sorted by length": lambda rng, n: noisy(rng, n) * (1 + np.arange(n) % 12 / 12),
    "rounded": lambda rng, n: noisy(rng, n).round(2),
}
# Each takes the healthy values from the fault on, and gives their factors.
FAULTS = {
    "one batch": lambda after: np.where(after == 0, 8, 1),
    "recovers": lambda after: 1 + 7 * np.exp(-after / 10),
    "lasting jump": lambda after: 5 + 0 * after,
    "jump and back": lambda after: np.where(after < 25, 6, 1),
    "blows up": lambda after: 1.25 ** np.minimum(after + 1, 30),
    "lasting fall": lambda after: 0.03 + 0 * after,
}


def faulty(rng, n, fault):
    """Return a curve, and the row at which its fault begins."""
    values, row = noisy(rng, n), int(rng.integers(n // 3, n - 30))
    values[row:] *= FAULTS[fault](np.arange(n - row))
    return values, row


def spikes_of(values):
    return find_spikes("loss", np.arange(len(values)), values)


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_curve_has_no_spike(kind):
    for seed, rows in enumerate([5, 20, 60, 200, 1000, 3000] * 3):
        assert spikes_of(HEALTHY[kind](np.random.default_rng(seed), rows)) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_one_spike_that_begins_where_the_fault_does(fault):
    for seed in range(10):
        values, row = faulty(np.random.default_rng(seed), 1000, fault)
        (spike,) = spikes_of(values)
        assert 0 <= spike.first_step - row <= (5 if fault == "blows up" else 0)
        assert spike.value == values[spike.step]
        assert spike.is_fall == ("fall" in fault)
        assert spike.level == pytest.approx(np.median(values[row - 15 : row]), rel=0.25)


def test_many_spikes_do_not_hide_each_other_and_the_largest_is_first():
    values = np.random.default_rng(0).normal(1, 0.05, 1000)
    values[30::40] = 3
    values[510], values[600], values[700] = 9, np.nan, 0
    found = spikes_of(values)
    assert found[0].step == 510
    assert {spike.step for spike in found} == {*range(30, 1000, 40), 700}


@pytest.mark.parametrize(("length", "epochs", "bad"), [(10, 16, 1), (8, 40, 1), (20, 30, 2)])
@pytest.mark.parametrize("is_shuffled", [True, False])
def test_a_bad_sequence_in_each_short_epoch_is_no_noise(length, epochs, bad, is_shuffled):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        places = [
            rng.permutation(length)[:bad] if is_shuffled else [3, 6][:bad] for _ in range(epochs)
        ]
        rows = (np.array(places) + length * np.arange(epochs)[:, None]).ravel()
        values = noisy(rng, length * epochs)
        values[rows] *= 4
        found = {spike.step for spike in spikes_of(values)}
        assert len(found - set(rows)) <= 1
        assert len(found) >= len(rows) / 2


def test_a_negative_loss_has_spikes_too():
    values = np.random.default_rng(0).normal(-3, 0.1, 200)
    values[80], values[150] = 2, -30
    assert [spike.step for spike in spikes_of(values)] == [150, 80]


def test_a_fall_between_rows_far_apart_is_just_learning():
    values = np.repeat([2.0, 0.2], 40)
    assert [spike.step for spike in spikes_of(values)] == [40]
    assert find_spikes("loss", np.arange(80) * 5000, values) == []


@pytest.mark.parametrize("pair", [(0, 0), (1, 1), (-1.7e308, 1.7e308), (0, 5e-324), (1, np.inf)])
@pytest.mark.filterwarnings("error")
def test_any_values_can_be_judged(pair):
    assert spikes_of(np.tile(pair, 100)) == []


def test_any_step_is_described_by_what_came_before_it():
    steps, values = np.arange(0, 3000, 10), np.random.default_rng(0).normal(2, 0.1, 300)
    values[200:204] = 5, 7, 9, 4
    usual, rising = (spike_at("loss", steps, values, step) for step in (1000, 2010))
    assert (usual.step, usual.value) == (1000, values[100])
    assert usual.size < 4
    assert (rising.first_step, rising.value) == (2000, 7)
    for one in (usual, rising):
        assert (one.level, one.spread) == pytest.approx((2, 0.1), abs=0.06)
    assert spike_at("loss", steps, values, 0).size < 4
    assert spike_at("loss", steps, values, 1001) is None


@pytest.mark.parametrize(
    ("names", "loss"),
    [
        ("lr train_loss loss val_loss", "loss"),
        ("train_loss_epoch train_loss_step", "train_loss_step"),
        ("dev_bits_per_byte bits_per_byte", "bits_per_byte"),
        ("kl_loss totalLoss", "totalLoss"),
        ("train/nll eval/loss", "train/nll"),
        ("loss_scale lossScale lr accuracy grad_norm loss/grad_norm loss_std valLoss", None),
    ],
)
def test_the_training_loss_is_told_by_its_name(names, loss):
    assert loss_metric(names.split()) == loss


@pytest.mark.filterwarnings("ignore::toolkit.ToolkitWarning")
def test_the_report_and_the_pages_show_a_spike_and_offer_to_replay_it(cli, tmp_path):
    values = noisy(np.random.default_rng(1), 200)
    values[119], values[150] = 77.5, np.nan
    with runs.start({}, dir=tmp_path / "runs/a") as run:
        for value in values:
            run.log(loss_scale=1e9 if run.step == 50 else 1, **{'the "loss"': value})
    text = cli("report", "runs/a").stdout
    assert "to 77.5 at step 120" in text
    assert "toolkit replay runs/a --isolate --step 120" in text
    (spike,) = json.loads(cli("report", "runs/a", "--json", "--html", "a.html").stdout)["spikes"]
    assert (spike["metric"], spike["step"], spike["value"]) == ('the "loss"', 120, 77.5)
    cli("runs", "--html", "all.html")
    for name in ("a.html", "all.html"):
        page = (tmp_path / name).read_text()
        assert page.count('<circle class="spike"') == 2  # On the linear and on the log scale.
        assert "a spike at step 120" in page


def test_a_long_run_has_searched_for_its_spikes_when_it_ends(command):
    with runs.start({}, dir="run") as run:
        for step in range(1, 1001):
            run.log(loss=9 if step == 500 else 1, **{"x" * 10_000: 0})
    assert json.loads((run.dir / ".state/spikes.json").read_text())["spikes"][0][1] == 500


def test_a_long_runs_spikes_are_searched_again_when_it_has_grown(command):
    with runs.start({}, dir="run") as run:
        pass
    padding = "x" * 150  # The result is only kept for a large file.
    for first in (1, 70_001):
        with (run.dir / "metrics.jsonl").open("a") as file:
            for step in range(first, first + 70_000):
                loss = 9 if step in (2**15 + 1, 100_000) else 1 + step % 7 / 100
                file.write(f'{{"step": {step}, "loss": {loss}, "{padding}": 0}}\n')
        found, again = (json.loads(command("report", "run", "--json").out) for _ in range(2))
        assert found["spikes"] == again["spikes"]
    assert {spike["step"] for spike in found["spikes"]} == {2**15 + 1, 100_000}


def test_a_value_far_above_all_before_is_a_spike_however_wild_the_noise():
    rng = np.random.default_rng(0)
    values = np.append(1.1, 10 ** rng.uniform(-8, -0.5, 79) * (rng.random(79) < 0.7))
    assert not find_spikes("loss", np.arange(80), values)
    values[65] = 250
    assert [spike.step for spike in find_spikes("loss", np.arange(80), values)] == [65]
