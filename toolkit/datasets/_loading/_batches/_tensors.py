"""Arrays as PyTorch tensors."""

from typing import Any

import numpy as np

from toolkit._extras import require


def is_text(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "O"


def as_tensor(values: Any, device: Any, *, is_label: bool) -> Any:
    """Convert an array, and move it or a tensor to `device`. Text stays as it is."""
    if is_text(values):
        return values
    if isinstance(values, np.ndarray):
        torch = require("torch", purpose="A batch of tensors")
        # torch has next to no operations on unsigned types beyond uint8.
        widen = is_label or (values.dtype.kind == "u" and values.itemsize > 1)
        values = torch.from_numpy(values.astype(np.int64, copy=False) if widen else values)
    return values if device is None else values.to(device)


def send(tensor: Any, device: Any) -> Any:
    """Copy a small tensor to a device, without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
