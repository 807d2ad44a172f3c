"""The global random generators of Python, NumPy and PyTorch on every device."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from toolkit._libraries import Patches

# JSON values, so that loading them unpickles nothing.
RandomState = dict[str, Any]

_late_torch = Patches()


class OwnGenerators:
    """A block that draws what a worker with this seed would, and leaves the program's draws alone.

    Entering it again goes on where it was left.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._inside: dict[str, Any] | None = None
        self._outside: dict[str, Any] = {}

    def __enter__(self) -> None:
        self._outside = _copy_cpu_generators()
        if self._inside is None:
            seed_generators(self._seed)
        else:
            _set_cpu_generators(self._inside)

    def __exit__(self, *error: object) -> None:
        self._inside = _copy_cpu_generators()
        _set_cpu_generators(self._outside)


def seed_generators(seed: int) -> None:
    """Seed those of the CPU, which a dataset may draw from."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _copy_cpu_generators() -> dict[str, Any]:
    copies = {"python": random.getstate(), "numpy": np.random.get_state()}
    torch = sys.modules.get("torch")
    return {**copies, "torch": torch.get_rng_state()} if torch else copies


def _set_cpu_generators(copies: dict[str, Any]) -> None:
    random.setstate(copies["python"])
    np.random.set_state(copies["numpy"])
    if "torch" in copies:
        sys.modules["torch"].set_rng_state(copies["torch"])


def seed_all(seed: int) -> None:
    """Seed those of every device, also of a PyTorch that is imported later."""
    seed_generators(seed)
    with_torch(lambda torch: torch.manual_seed(seed))


def with_torch(action: Callable[[Any], object]) -> None:
    """Do it now, or when the program has imported PyTorch, after what is waiting already."""
    if torch := sys.modules.get("torch"):
        action(torch)
    else:
        _late_torch.on_import(["torch"], action)


def stop_waiting_for_torch() -> None:
    _late_torch.undo()


def random_state() -> RandomState:
    return to_json(copy_generators())


def copy_generators() -> dict[str, Any]:
    """Copy the states as they are, which is cheap enough to do for each batch."""
    copies = _copy_cpu_generators()
    if torch := sys.modules.get("torch"):
        for kind, devices in _accelerators(torch).items():
            if not devices.is_initialized():
                continue
            # The current one is saved apart, since a resume or replay may be given another.
            copies[kind] = devices.get_rng_state()
            numbers = range(devices.device_count())
            copies |= {f"{kind}:{number}": devices.get_rng_state(number) for number in numbers}
        if _uses_mps(torch):
            copies["mps"] = torch.mps.get_rng_state()
    return copies


def to_json(copies: dict[str, Any]) -> RandomState:
    _, key, *rest = copies["numpy"]
    plain = {"python": copies["python"], "numpy": [np.asarray(key).tolist(), *rest]}
    return {name: plain.get(name) or state_as_text(state) for name, state in copies.items()}


def state_as_text(state: Any) -> str:
    """For a PyTorch generator's. `.numpy()` fails where PyTorch was built for an older NumPy."""
    return bytes(state.tolist()).hex()


def state_from_text(text: str) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def restore_random(state: RandomState) -> None:
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
    if "numpy" in state:
        key, position, has_gauss, cached = state["numpy"]
        np.random.set_state(("MT19937", np.array(key, np.uint32), position, has_gauss, cached))
    if "torch" in state:
        with_torch(lambda torch: _restore_torch(torch, state))


def _restore_torch(torch: Any, state: RandomState) -> None:
    def tensor(name: str) -> Any:
        return state_from_text(state[name])

    torch.set_rng_state(tensor("torch"))
    for kind, devices in _accelerators(torch).items():
        if kind in state and devices.device_count():
            devices.init()  # Starting runs the seeds that were queued, and those must come first.
            for number in range(devices.device_count()):
                if f"{kind}:{number}" in state:
                    devices.set_rng_state(tensor(f"{kind}:{number}"), number)
            devices.set_rng_state(tensor(kind))
    if "mps" in state and _uses_mps(torch):
        torch.mps.set_rng_state(tensor("mps"))


def _accelerators(torch: Any) -> dict[str, Any]:
    return {kind: vars(torch)[kind] for kind in ("cuda", "xpu") if kind in vars(torch)}


def _uses_mps(torch: Any) -> bool:
    return sys.platform == "darwin" and bool(torch.backends.mps.is_available())
