"""The snapshots that an observed run keeps for its largest spikes, after it has pruned the rest.

They lie a folder deeper than its checkpoints, so that none is taken for the run's latest state.
"""

from collections.abc import Sequence

from toolkit.runs._store._checkpoints import (
    STATE_FILE,
    Checkpoint,
    discard_out_of_sight,
    link_files,
    numbered_paths,
    read_checkpoint,
    remove_if_empty,
)
from toolkit.runs._store._folder import RunFolder, discard
from toolkit.runs._store._spikes import Spike, find_spikes, read_metric

BEFORE_SPIKES = "before-spikes"
_BYTES_OF_HISTORY = 200_000  # About 2,000 rows, which tell the noise.


def kept_for_spikes(folder: RunFolder) -> list[Checkpoint]:
    files = (folder.checkpoints / BEFORE_SPIKES).glob(f"[0-9]*/{STATE_FILE}")
    return [read_checkpoint(file.parent) for file in files]


def is_before(checkpoint: Checkpoint, spike: Spike) -> bool:
    """The update before the spike may be its cause."""
    return checkpoint.step < spike.first_step - 1


def recent_spikes(folder: RunFolder) -> list[Spike]:
    """Search the loss since the oldest snapshot that is not pruned yet."""
    if not (paths := numbered_paths(folder)):
        return []
    oldest = read_checkpoint(paths[0])
    start = max(0, oldest.state["metrics_bytes"] - _BYTES_OF_HISTORY)
    found = find_spikes("loss", *read_metric(folder.metrics, "loss", start))
    return [spike for spike in found if is_before(oldest, spike)]


def keep_for(folder: RunFolder, spikes: Sequence[Spike], count: int) -> None:
    """Keep the last snapshot before each of the largest, as hard links, and no other."""
    place, kept = folder.checkpoints / BEFORE_SPIKES, kept_for_spikes(folder)
    there = [*map(read_checkpoint, numbered_paths(folder)), *kept]
    wanted: dict[str, Checkpoint] = {}
    for spike in sorted(spikes, key=lambda spike: -spike.size):
        before = [one for one in there if is_before(one, spike)]
        if before and len(wanted) < count:
            last = max(before, key=lambda one: one.step)
            wanted[last.path.name] = last
    for one in kept:
        if wanted.pop(one.path.name, None) is None:
            discard_out_of_sight(one.path, folder)
    for name, one in wanted.items():
        discard(draft := place / ".draft")
        link_files(one.path, draft)
        draft.rename(place / name)
    remove_if_empty(place)
