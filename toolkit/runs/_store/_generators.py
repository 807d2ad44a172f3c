"""The global random generators of Python, NumPy and, if it is loaded, PyTorch on every device."""

import random
import sys
from typing import Any

import numpy as np

# JSON values, so that loading them unpickles nothing.
RandomState = dict[str, Any]


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def random_state() -> RandomState:
    return to_json(copy_generators())


def copy_generators() -> dict[str, Any]:
    """Copy the states as they are, which is cheap enough to do for each batch."""
    copies = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        copies["torch"] = torch.get_rng_state()
        for kind, devices in _accelerators(torch).items():
            if not devices.is_initialized():
                continue
            # The current one is saved apart, since a resume or replay may be given another.
            copies[kind] = devices.get_rng_state()
            others = set(range(devices.device_count())) - {devices.current_device()}
            copies |= {f"{kind}:{number}": devices.get_rng_state(number) for number in others}
        if _uses_mps(torch):
            copies["mps"] = torch.mps.get_rng_state()
    return copies


def to_json(copies: dict[str, Any]) -> RandomState:
    _, key, *rest = copies["numpy"]
    plain = {"python": copies["python"], "numpy": [np.asarray(key).tolist(), *rest]}
    # Not `.numpy()`, which fails where PyTorch was built for an older NumPy.
    return {name: plain.get(name) or bytes(state.tolist()).hex() for name, state in copies.items()}


def restore_random(state: RandomState) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    key, position, has_gauss, cached = state["numpy"]
    np.random.set_state(("MT19937", np.array(key, np.uint32), position, has_gauss, cached))
    if (torch := sys.modules.get("torch")) is None or "torch" not in state:
        return

    def tensor(name: str) -> Any:
        return torch.frombuffer(bytearray.fromhex(state[name]), dtype=torch.uint8)

    torch.set_rng_state(tensor("torch"))
    for kind, devices in _accelerators(torch).items():
        if kind in state and devices.is_available():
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
