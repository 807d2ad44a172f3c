"""The seed of the run in progress, which `random_seed_offset="run"` follows."""

from typing import Any

_seed: int | None = None


def set_run_seed(seed: int | None) -> None:
    """Call it when a run starts, and with None when it has ended."""
    global _seed
    _seed = seed


def run_seed() -> int | None:
    return _seed


class RunSeed:
    """Reads the seed when asked, as a dataset may be older than its run.

    A spawned worker has no run of its own, so a pickle carries the seed along.
    """

    _carried: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_carried": self._carried if _seed is None else _seed}

    def get(self) -> int:
        return (self._carried or 0) if _seed is None else _seed
