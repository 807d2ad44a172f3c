"""`resume --skip`: which loaders have the tags, and which checkpoint they have not harmed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from toolkit._errors import ToolkitValueError
from toolkit.runs._live._request import Skipping
from toolkit.runs._replay._asking import locate
from toolkit.runs._replay._failure import Failure, failure_of
from toolkit.runs._replay._plan import Trial, Whereabouts
from toolkit.runs._replay._routes import AFFORDABLE_SECONDS, Routes
from toolkit.runs._replay._trials import Trials
from toolkit.runs._report._summary import RunSummary, summarize
from toolkit.runs._resume._saved_config import secret_overrides
from toolkit.runs._store._checkpoints import Checkpoint, resumable_checkpoints
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._metrics import read_rows


def plan_skipping(
    folder: RunFolder, tags: Sequence[str], overrides: Sequence[str], say: Callable[[str], None]
) -> Skipping:
    summary = summarize(folder)
    if summary.status == "running":
        raise ToolkitValueError(f"The run {folder} is still running. Stop it first.")
    failure = failure_of(summary)
    candidates = locate(summary, tags, overrides)
    culpable = _loaders_that_cure(summary, failure, candidates, overrides) if failure else set()
    places = [place for group in candidates for place in _choose(group, culpable, failure)]
    by_loader: dict[str, list[str]] = {}
    for place in places:
        by_loader.setdefault(place.loader, []).append(place.tag)
        say(f"The loader {place.loader!r} leaves out {place.tag!r}.")
    earlier = summary.record["skipped"]
    news = [place for place in places if place.tag not in earlier.get(place.loader, ())]
    checkpoint = _unharmed(summary, failure, news, say)
    # Weights may be NaN since an earlier epoch's use, if little is logged.
    is_in_doubt = any(
        place.resumes and place.last_use and place.last_use.epoch > 1 for place in news
    )
    if failure and failure.is_nan and checkpoint and is_in_doubt:
        checkpoint = _proven(summary, failure, checkpoint, by_loader, overrides)
    return Skipping(by_loader, checkpoint.path.name if checkpoint else None)


def _loaders_that_cure(
    summary: RunSummary,
    failure: Failure,
    candidates: Sequence[Sequence[Whereabouts]],
    overrides: Sequence[str],
) -> set[str]:
    """Where several loaders have the same tags, try leaving them out of each, and then of all."""
    loaders = {place.loader for group in candidates if len(group) > 1 for place in group}
    routes = Routes(summary, failure)
    if not loaders or failure.may_be_a_hang:  # A trial that hangs would never answer.
        return set()
    route = routes.exact if routes.is_affordable(routes.exact) else [*routes.cheap(None)][-1]
    with Trials(summary.folder, secret_overrides(overrides)) as trials:

        def cures(chosen: set[str]) -> bool:
            left_out: dict[str, list[str]] = {}
            for place in (p for group in candidates for p in _choose(group, chosen, failure)):
                left_out.setdefault(place.loader, []).append(place.tag)
            trial = Trial(route, failure.signature, left_out=left_out)
            return not failure.came_back(trials.run(trial))

        if curing := {loader for loader in loaders if cures({loader})}:
            return curing if len(curing) == 1 else set()
        return loaders if cures(loaders) else set()


def _proven(
    summary: RunSummary,
    failure: Failure,
    newest: Checkpoint,
    left_out: dict[str, list[str]],
    overrides: Sequence[str],
) -> Checkpoint | None:
    """Return the first from which the NaN stays away without the tags; `newest` if none is."""
    routes = Routes(summary, failure)
    starts = [c for c in resumable_checkpoints(summary.folder) if c.time <= newest.time]
    with Trials(summary.folder, secret_overrides(overrides)) as trials:
        for start in [*starts, None]:
            route = replace(routes.exact, checkpoint=start.path.name if start else None)
            if not routes.is_affordable(route):
                break
            if not failure.came_back(
                trials.run(Trial(route, failure.signature, left_out=left_out))
            ):
                return start
    return newest


def _choose(
    places: Sequence[Whereabouts], loaders: set[str], failure: Failure | None
) -> Sequence[Whereabouts]:
    """Take those loaders, or else the one that failed on the tag, or else those that train.

    With them goes any other that has the very same sequence, as one for statistics does.
    """
    in_hand = (
        {mark.loader: mark.address[:2] for mark in failure.position.batches} if failure else {}
    )
    chosen = (
        [place for place in places if place.loader in loaders]
        or [p for p in places if p.last_use and in_hand.get(p.loader) == p.last_use[:2]]
        or [place for place in places if place.resumes]
        or places
    )
    contents = {place.content for place in chosen} - {None}
    return [place for place in places if place in chosen or place.content in contents]


def _unharmed(
    summary: RunSummary,
    failure: Failure | None,
    places: Sequence[Whereabouts],
    say: Callable[[str], None],
) -> Checkpoint | None:
    checkpoints = resumable_checkpoints(summary.folder)
    nan = summary.nan if summary.nan and summary.nan.is_lasting else None
    was_ended = summary.status in ("interrupted", "stopped") and nan is None
    is_held_out = bool(places) and not any(place.resumes for place in places)
    if is_held_out and nan is not None:
        # It may have fed the training all the same, with statistics. Then the NaN is in the metric
        # that is logged the most.
        counts = Counter(name for row in read_rows(summary.folder.metrics) for name in row)
        is_held_out = counts[nan.metric] < max(counts[name] for name in counts if name != "step")
    if failure is None or was_ended or is_held_out or not checkpoints:
        return next(iter(checkpoints), None)
    if nan is not None:  # Also if the run went on, and then crashed.
        checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.time < nan.time]
    used = [place for place in places if place.last_use and place.resumes]
    # NaN stays in the weights, so none may have been used. An exception has one cause: the latest.
    needs = any if nan is None else all
    for checkpoint in checkpoints:
        if not used or needs(_is_before(checkpoint, place) for place in used):
            return checkpoint
    lack = "Every checkpoint is from after those sequences were used"
    if not checkpoints or summary.seconds <= AFFORDABLE_SECONDS:
        say(f"{lack}, so the run starts again. They are kept in {summary.folder.earlier}.")
        return None
    say(f"warning: {lack}. Going on from the oldest; if they have harmed it, start a new run.")
    return checkpoints[-1]


def _is_before(checkpoint: Checkpoint, place: Whereabouts) -> bool:
    state = checkpoint.state["loaders"].get(place.loader)
    return not (state and place.last_use) or (state["epoch"], state["step"]) <= place.last_use[:2]
