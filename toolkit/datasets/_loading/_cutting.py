"""Cutting an order into batches, and dealing them out to ranks.

A batch is a run of consecutive sequences, so all batches are given by their edges: batch `i` is
`edges[i]:edges[i + 1]`. At each step the ranks take the next `world_size` batches, one each. What
has been handed out is therefore always the start of the order, whatever the number of ranks.
"""

import numpy as np

from toolkit.datasets._spec import Indices

# Below this size, measuring a batch for every possible start beats a NumPy call for each batch.
_SMALL = 32


def cut(capacities: Indices) -> Indices:
    """Fill each batch in turn, until its size would exceed the capacity of a member."""
    count = len(capacities)
    small_sizes = _small_sizes(capacities)
    sizes = np.arange(1, min(int(capacities.max(initial=1)), count) + 1)
    edges, start = [0], 0
    while start < count:
        size = small_sizes[start]
        if size == _SMALL:
            limits = np.minimum.accumulate(capacities[start : start + capacities[start]])
            size = int(np.count_nonzero(limits >= sizes[: len(limits)]))
        start += size
        edges.append(start)
    return np.array(edges, np.int64)


def _small_sizes(capacities: Indices) -> bytes:
    """Return the size of the batch that would start at each sequence, up to `_SMALL`."""
    capped = np.minimum(capacities, _SMALL).astype(np.uint8)
    limits, sizes = capped.copy(), np.ones_like(capped)
    for ahead in range(1, min(int(capped.max(initial=1)), len(capped))):
        np.minimum(limits[:-ahead], capped[ahead:], out=limits[:-ahead])
        sizes[:-ahead] += (limits[:-ahead] > ahead).view(np.uint8)
    return sizes.tobytes()


def cut_evenly(count: int, size: int) -> Indices:
    return np.append(np.arange(0, count, size), count)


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
