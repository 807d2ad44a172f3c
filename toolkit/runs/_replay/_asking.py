"""Asking a run's loaders about their data. Only its program can build them, so a trial does."""

from collections.abc import Sequence
from pathlib import Path

from toolkit._errors import ToolkitKeyError, ToolkitValueError
from toolkit._secrets import HIDDEN, MaskedArguments
from toolkit.runs._replay._failure import failure_of
from toolkit.runs._replay._plan import Locating, Outcome, Route, Showing, Trial, Whereabouts
from toolkit.runs._replay._routes import Routes
from toolkit.runs._replay._trials import Trials
from toolkit.runs._report._summary import RunSummary, summarize
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._positions import describe_batch, read_position
from toolkit.runs._store._steps import batch_at


def locate(
    summary: RunSummary, tags: Sequence[str], overrides: Sequence[str] = (), *, show: bool = False
) -> list[Whereabouts]:
    """Find the loader of each tag. `seq-7` may well be in the training and the held-out data."""
    question = Locating(tuple(dict.fromkeys(tags)), show)
    outcome = _ask(summary, question, overrides)
    failure = failure_of(summary)
    in_hand = (
        {mark.loader: mark.address[:2] for mark in failure.position.batches} if failure else {}
    )
    chosen = []
    for tag in question.tags:
        places = [place for place in outcome.whereabouts if place.tag == tag]
        if not places:
            raise _unknown(summary, tag, outcome)
        failing = [p for p in places if p.last_use and in_hand.get(p.loader) == p.last_use[:2]]
        chosen += failing or [place for place in places if place.resumes] or places
    return chosen


def show_data(path: str | Path, *, tags: Sequence[str], step: int | None) -> str:
    """Return a run's sequences, or its batch at a logged step, as a person reads them."""
    summary = summarize(RunFolder.existing(path))
    if step is None:
        places = locate(summary, tags, show=True)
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
    pairs = zip(overrides, MaskedArguments(overrides).shown, strict=True)
    secrets = [given for given, shown in pairs if HIDDEN in shown]
    with Trials(folder, secrets) as trials:
        return trials.run(Trial(route, question=question))


def _unknown(summary: RunSummary, tag: str, outcome: Outcome) -> ToolkitKeyError:
    if not outcome.has_loaders:
        hint = outcome.headline or "Its batches cannot be seen: pass its DataLoader to run.attach."
    else:
        marks = read_position(summary.folder, 0).loaders
        example = next((mark.tags[0] for mark in marks if mark.tags), None)
        hint = outcome.refusal or (f"Its tags look like {example!r}." if example else "")
    return ToolkitKeyError(f"The run {summary.folder} has no sequence {tag!r}. {hint}".strip())
