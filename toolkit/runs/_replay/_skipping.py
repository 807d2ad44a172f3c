"""`resume --skip`: which loaders have the tags, and which checkpoint they have not harmed."""

from collections.abc import Callable, Sequence

from toolkit._errors import ToolkitValueError
from toolkit.runs._live._request import Skipping
from toolkit.runs._replay._asking import locate
from toolkit.runs._replay._failure import Failure, failure_of
from toolkit.runs._replay._plan import Whereabouts
from toolkit.runs._replay._routes import AFFORDABLE_SECONDS, checkpoints_before
from toolkit.runs._report._summary import RunSummary, summarize
from toolkit.runs._store._checkpoints import Checkpoint, resumable_checkpoints
from toolkit.runs._store._folder import RunFolder


def plan_skipping(
    folder: RunFolder, tags: Sequence[str], overrides: Sequence[str], say: Callable[[str], None]
) -> Skipping:
    summary = summarize(folder)
    if summary.status == "running":
        raise ToolkitValueError(f"The run {folder} is still running. Stop it first.")
    failure = failure_of(summary)
    places = locate(summary, tags, overrides)
    by_loader: dict[str, list[str]] = {}
    for place in places:
        by_loader.setdefault(place.loader, []).append(place.tag)
        say(f"The loader {place.loader!r} leaves out {place.tag!r}.")
    earlier = summary.record["skipped"]
    news = [place for place in places if place.tag not in earlier.get(place.loader, ())]
    checkpoint = _unharmed(summary, failure, news, say)
    return Skipping(by_loader, checkpoint.path.name if checkpoint else None)


def _unharmed(
    summary: RunSummary,
    failure: Failure | None,
    places: Sequence[Whereabouts],
    say: Callable[[str], None],
) -> Checkpoint | None:
    was_ended = summary.status in ("interrupted", "stopped") and summary.nan is None
    if failure is None or was_ended:
        return next(iter(resumable_checkpoints(summary.folder)), None)
    checkpoints = checkpoints_before(summary, failure)
    if summary.nan is not None:  # Also if the run went on, and then crashed.
        checkpoints = [c for c in checkpoints if c.time < summary.nan.time]
    used = [place for place in places if place.last_use and place.resumes]
    # NaN stays in the weights, so none may have been used. An exception has one cause: the latest.
    needs = all if summary.nan is not None else any
    for checkpoint in checkpoints:
        if not used or needs(_is_before(checkpoint, place) for place in used):
            return checkpoint
    if not checkpoints or summary.seconds <= AFFORDABLE_SECONDS:
        return None
    say(
        f"warning: every checkpoint is from after those sequences were used. Going on from the "
        f"oldest, {checkpoints[-1].path.name}; if they have harmed it, start a new run."
    )
    return checkpoints[-1]


def _is_before(checkpoint: Checkpoint, place: Whereabouts) -> bool:
    state = checkpoint.state["loaders"].get(place.loader)
    return not (state and place.last_use) or (state["epoch"], state["step"]) <= place.last_use[:2]
