"""The global generators of `random`, NumPy and torch, which a user's dataset may draw from."""

import random
import sys
from typing import Any

import numpy as np


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class OwnGenerators:
    """A block that draws what a worker with this seed would, and leaves the program's draws alone.

    Entering it again goes on where it was left.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._inside: dict[str, Any] | None = None
        self._outside: dict[str, Any] = {}

    def __enter__(self) -> None:
        self._outside = _states()
        if self._inside is None:
            seed_generators(self._seed)
        else:
            _restore(self._inside)

    def __exit__(self, *error: object) -> None:
        self._inside = _states()
        _restore(self._outside)


def _states() -> dict[str, Any]:
    states = {"random": random.getstate(), "numpy": np.random.get_state()}
    torch = sys.modules.get("torch")
    return {**states, "torch": torch.get_rng_state()} if torch else states


def _restore(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    if "torch" in states:
        sys.modules["torch"].set_rng_state(states["torch"])
