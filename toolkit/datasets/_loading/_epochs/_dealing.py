"""Dealing batches out to ranks.

A batch is a run of consecutive sequences, so all batches are given by their edges: batch `i` is
`edges[i]:edges[i + 1]`. At each step the ranks take the next `world_size` batches, one each. What
has been handed out is therefore always the start of the order, whatever the number of ranks.
"""

import numpy as np

from toolkit.datasets._base._spec import Indices
from toolkit.datasets._loading._handle import BatchAddress


def last_change(address: BatchAddress) -> tuple[int, int]:
    """Return the steps and sequences that were done when the present ranks took over."""
    return address.history[-1] if address.history else (0, 0)


def deal(edges: Indices, world_size: int, uneven: str) -> Indices | None:
    """Make the number of batches a multiple of the ranks, as `uneven` says; None if impossible."""
    spare = (len(edges) - 1) % world_size
    if not spare or uneven == "allow":
        return edges
    return edges[:-spare] if uneven == "drop" else _split_last(edges, spare, world_size - spare)


def _split_last(edges: Indices, spare: int, missing: int) -> Indices | None:
    """Gain `missing` batches from the last `spare` ones, or from as few more as it takes."""
    # How many batches could be gained from the last one, the last two, and so on.
    gains = np.cumsum(np.diff(edges)[::-1] - 1)
    if gains[-1] < missing:
        return None
    first = len(gains) - max(spare, int(np.searchsorted(gains, missing)) + 1)
    sizes = np.diff(edges[first:])
    pieces = np.ones_like(sizes)
    for _ in range(missing):
        pieces[np.argmax(sizes / pieces)] += 1
    starts = [
        start + size * np.arange(count) // count
        for start, size, count in zip(edges[first:-1], sizes, pieces, strict=True)
    ]
    return np.concatenate([edges[:first], *starts, edges[-1:]])
