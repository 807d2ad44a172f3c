"""Reading from a run's folder how it failed: an exception, a signal, a stall, a NaN or a spike."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._api import Stage
from toolkit.replay._experiment import SOON
from toolkit.replay._nodes import can_start
from toolkit.replay._oracles import (
    ANY_DEATH,
    COLLECTIVE,
    STALL,
    NotFinite,
    Oracle,
    Spikes,
    signature_in,
    signature_of,
)
from toolkit.replay._routes import Case, ranks_at
from toolkit.runs._api import (
    Checkpoint,
    Ending,
    LoaderPosition,
    NanNote,
    RankPosition,
    RunSummary,
    Spike,
    changed_sources,
    has_sources,
    is_before,
    kept_for_spikes,
    loss_metric,
    read_metric,
    read_steps,
    resumable_checkpoints,
    saved_at_failure,
    spike_at,
    trainer_checkpoints,
)

# Only the stored report is left of the error. PyTorch raises it at once, while the loop is still
# some batches before the worker's.
_WORKER_DIED = r"worker (\(pid.*\) )?((was|is) killed by|exited)"
_WORKER_HUNG = "DataLoader timed out"
_WORKERS_AHEAD = 32
_LEAST_STALL_SECONDS = 30
_MOST_EXCUSED_SECONDS = 3600
_LEAST_SPIKE_SIZE = 3
_NOISE_SPREADS = 8  # Healthy batches reach about this far.
_HIGHEST_LIMIT = 0.8
_EARLY_STEPS = 8  # A trial may move the suspects to an earlier batch.


def case_of(summary: RunSummary) -> Case | None:
    """A NaN is the failure unless the run went on to crash. Ending it by hand is no crash."""
    ending, nan = next(iter(summary.endings), None), summary.nan
    was_ended = ending and (summary.status in ("interrupted", "stopped") or ending.is_consequence)
    if nan and (not ending or summary.has_ended_on_nan or (was_ended and nan.is_lasting)):
        return case_of_nan(summary, nan)
    return _case_of_ending(summary, ending) if ending else None


def required_case(summary: RunSummary, step: int | None) -> Case:
    """Without `step` and without another failure, it is the run's largest spike."""
    folder = summary.folder
    if step is not None:
        loss = loss_metric(summary.metrics)
        spike = spike_at(loss, *read_metric(folder.metrics, loss), step) if loss else None
        if spike is None:
            raise ToolkitValueError(f"The run {folder} has logged no finite loss at step {step}.")
        if spike.size < _LEAST_SPIKE_SIZE:
            raise ToolkitValueError(
                f"At step {step}, {loss} is {spike.value:.3g}, which is as usual: about "
                f"{spike.level:.3g}, give or take {spike.spread:.2g}. To see that batch: "
                f"toolkit data show {folder} --step {step}"
            )
        return _case_of_spike(summary, spike)
    if case := case_of(summary):
        return case
    if summary.spikes:
        return _case_of_spike(summary, summary.spikes[0])
    if summary.status == "running":
        raise ToolkitValueError(f"The run {folder} is still running.")
    if summary.record.observed and loss_metric(summary.metrics) is None:
        raise ToolkitValueError(
            f"The run {folder} raised no error, so there is nothing to replay. It has logged no "
            "loss, since nothing called `backward` on one, so a NaN would have gone unseen."
        )
    raise ToolkitValueError(
        f"The run {folder} did not fail: there is nothing to replay. To ask what made the loss "
        "of one step, give --step N."
    )


def case_of_nan(summary: RunSummary, nan: NanNote) -> Case:
    times = {name: one.time for name, one in _checkpoints(summary).items() if one.time < nan.time}
    starts = _starts(summary, times, nan.time)
    return _case(summary, NotFinite.of(nan.metric), str(nan), nan.position, starts, nan.rank)


def stall_limits(summary: RunSummary, case: Case) -> tuple[float, float] | None:
    """Return the idle seconds that are a stall: in a step, and in what may take long."""
    if not case.oracle.may_hang:
        return None
    usual = 20 * summary.seconds / case.position.step if case.position.step else 0
    limit = summary.record.stall or round(max(_LEAST_STALL_SECONDS, usual))
    return limit, max(limit, round(min(summary.seconds, _MOST_EXCUSED_SECONDS)))


def frozen(position: RankPosition) -> RankPosition:
    """Make it hashable, as a part of an experiment."""
    marks = (m._replace(tags=tuple(m.tags) if m.tags else None) for m in position.loaders)
    return position._replace(loaders=tuple(marks))


def _case_of_ending(summary: RunSummary, ending: Ending) -> Case:
    oracle, ahead = Oracle(ANY_DEATH, may_hang=True), 0
    if ending.report is not None and summary.status != "interrupted":
        oracle = Oracle(signature_of(ending.report), ending.is_consequence)
    elif worded := signature_in(ending.log_tail.reason):
        oracle = Oracle(worded, worded == COLLECTIVE)
    if oracle.signature[0].endswith("StallError") or _WORKER_HUNG in ending.headline:
        oracle = Oracle(STALL, may_hang=True)
    # A replay reads in its own process, which then dies as the loader's worker did.
    if re.search(_WORKER_DIED, ending.headline):
        oracle, ahead = Oracle(ANY_DEATH), _WORKERS_AHEAD
    times = {name: one.time for name, one in _checkpoints(summary).items()}
    position = ending.position
    if not position.loaders and position.step is None:  # Killed, and no loader had noted a step.
        position = position._replace(step=int(summary.metrics.get("step", 0)))
    starts = _starts(summary, times, position.ended or summary.last_sign_of_life)
    case = _case(summary, oracle, ending.headline, position, starts, ending.rank)
    is_saved = saved_at_failure(summary.folder, ending.rank) is not None
    return replace(case, batches_ahead=ahead, has_saved_state=is_saved)


def _case_of_spike(summary: RunSummary, spike: Spike) -> Case:
    folder, rise = summary.folder, spike.value - spike.level
    steps, values = read_metric(folder.metrics, spike.metric)
    heights = (values - spike.level) / rise
    is_calm = (steps >= spike.first_step) & np.isfinite(heights)
    for other in [spike, *summary.spikes]:
        is_calm &= (steps < other.first_step) | (steps > other.step + SOON)
    # The limit lies midway between the noise and the spike, by their ratio: a tenth of a huge spike
    # is still one. But no calm step of the run reaches it.
    share = min(0.5, math.sqrt(_NOISE_SPREADS / spike.size))
    share = min(_HIGHEST_LIMIT, max(share, 1.25 * heights[is_calm].max(initial=0)))
    limit = spike.level + share * rise
    # An early loss may lie as high as a later spike.
    calm = int(steps[(heights >= share) & (steps < spike.first_step)].max(initial=0)) + 1
    first = min(spike.first_step, max(calm, spike.first_step - _EARLY_STEPS))
    oracle = Spikes(("spike", spike.metric), first_step=first, level=spike.level, limit=limit)
    marks: dict[str, LoaderPosition] = {}
    for step, loader, address in read_steps(folder):
        if step <= spike.step:
            marks.pop(loader, None)
            stage: Stage = "in use" if step == spike.step else "finished"
            marks[loader] = LoaderPosition(loader, address, stage, None)
    per_step = summary.seconds / max(1, int(steps.max()))
    found = _checkpoints(summary).items()
    begins = [*((name, one.step) for name, one in found if is_before(one, spike)), (None, 0)]
    starts = {name: (spike.step - step) * per_step for name, step in begins}
    position = RankPosition(list(marks.values()), step=spike.step)
    return _case(summary, oracle, str(spike), position, starts, 0)


def _case(
    summary: RunSummary,
    oracle: Oracle,
    headline: str,
    position: RankPosition,
    starts: Mapping[str | None, float],
    rank: int,
) -> Case:
    loss, losses = loss_metric(summary.metrics), {}
    if loss is not None:
        steps, values = read_metric(summary.folder.metrics, loss)
        is_before = steps <= (position.step if position.step is not None else steps.max(initial=0))
        losses = dict(zip(steps[is_before].tolist(), values[is_before].tolist(), strict=True))
    world_size = ranks_at(position, summary.record)
    is_edited = bool(changed_sources(summary.folder))
    notes = {name: one.state.get("snapshot") for name, one in _checkpoints(summary).items()}
    return Case(
        oracle,
        headline,
        frozen(position),
        starts,
        rank,
        world_size,
        loss=loss,
        losses=losses,
        is_edited=is_edited if is_edited or has_sources(summary.folder) else None,
        can_start_all=summary.record.latest.distributed and can_start(world_size),
        snapshots={name: bool(one.get("is_late")) for name, one in notes.items() if one},
        is_observed=summary.record.observed is not None,
    )


def _checkpoints(summary: RunSummary) -> dict[str, Checkpoint]:
    """Return those that a trial can begin at, by name and the newest first."""
    folder, found = summary.folder, resumable_checkpoints(summary.folder)
    if summary.record.observed:
        found += [*trainer_checkpoints(folder), *kept_for_spikes(folder)]
        found.sort(key=lambda one: -one.time)
    return {str(one.path.relative_to(folder.checkpoints)): one for one in found}


def _starts(summary: RunSummary, times: Mapping[str, float], end: float) -> dict[str | None, float]:
    """Return how long the run took from each checkpoint, and from its start, to `end`."""

    def seconds(start: float) -> float:
        attempts = summary.record.attempts
        return sum(max(0, min(a.ended or end, end) - max(a.started, start)) for a in attempts)

    return {**{name: seconds(time) for name, time in times.items()}, None: seconds(0)}
