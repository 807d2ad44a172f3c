"""Asking a run's loaders about their data. Only its program can build them, so a trial does."""

from collections.abc import Sequence
from pathlib import Path

from toolkit._errors import ToolkitKeyError, ToolkitValueError
from toolkit.runs._replay._failure import failure_of
from toolkit.runs._replay._plan import Locating, Outcome, Route, Showing, Trial, Whereabouts
from toolkit.runs._replay._routes import Routes
from toolkit.runs._replay._trials import Trials
from toolkit.runs._report._summary import RunSummary, summarize
from toolkit.runs._resume._saved_config import secret_overrides
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._positions import describe_batch, read_position
from toolkit.runs._store._steps import batch_at


def locate(
    summary: RunSummary, tags: Sequence[str], overrides: Sequence[str] = (), *, show: bool = False
) -> list[list[Whereabouts]]:
    """Find the loaders that have each tag. `LOADER:TAG` names one of several."""
    loaders = {mark.loader for mark in read_position(summary.folder, 0).loaders}
    halves = {tag: tag.partition(":") for tag in tags}
    wanted = {
        tag: (loader, rest) if loader in loaders and rest else (None, tag)
        for tag, (loader, _, rest) in halves.items()
    }
    question = Locating(tuple(dict.fromkeys(tag for _, tag in wanted.values())), show)
    outcome = _ask(summary, question, overrides)
    found = []
    for given, (loader, tag) in wanted.items():
        places = [p for p in outcome.whereabouts if p.tag == tag and loader in (None, p.loader)]
        if not places:
            raise _unknown(summary, given, outcome)
        found.append(places)
    return found


def show_data(path: str | Path, *, tags: Sequence[str], step: int | None) -> str:
    """Return a run's sequences, or its batch at a logged step, as a person reads them."""
    summary = summarize(RunFolder.existing(path))
    if step is None:
        places = [place for group in locate(summary, tags, show=True) for place in group]
        return "\n\n".join(place.shown or f"No recent batch has {place.tag!r}." for place in places)
    if (found := batch_at(summary.folder, step)) is None:
        raise ToolkitKeyError(
            f"The run {summary.folder} has noted no batch for step {step}. It notes one for each "
            "run.log, from a Loader or from what was passed to run.attach."
        )
    loader, address = found
    of_all_ranks = tuple(address._replace(rank=rank) for rank in range(address.world_size))
    outcome = _ask(summary, Showing(loader, of_all_ranks, tuple(tags)), ())
    if not outcome.shown:
        reason = outcome.refusal or outcome.headline or "it holds no such sequence"
        raise ToolkitValueError(f"Cannot show {describe_batch(loader, address)}: {reason}")
    return outcome.shown


def _ask(summary: RunSummary, question: Locating | Showing, overrides: Sequence[str]) -> Outcome:
    folder = summary.folder
    if failure := failure_of(summary):
        exact = Routes(summary, failure).exact
        route = Route(exact.rank, exact.position, exact.checkpoint, last=1)
    else:  # From the start, since a run that is done has no batch left after its last checkpoint.
        checkpoint = None if summary.status == "done" else latest_checkpoint(folder)
        route = Route(
            0, read_position(folder, 0), checkpoint.path.name if checkpoint else None, last=1
        )
    with Trials(folder, secret_overrides(overrides)) as trials:
        return trials.run(Trial(route, question=question))


def _unknown(summary: RunSummary, tag: str, outcome: Outcome) -> ToolkitKeyError:
    if not outcome.has_loaders:
        hint = outcome.headline or "Its batches cannot be seen: pass its DataLoader to run.attach."
    else:
        marks = read_position(summary.folder, 0).loaders
        example = next((mark.tags[0] for mark in marks if mark.tags), None)
        hint = outcome.refusal or (f"Its tags look like {example!r}." if example else "")
    return ToolkitKeyError(f"The run {summary.folder} has no sequence {tag!r}. {hint}".strip())
