"""Defaults for two parts of the datasets' core that loading relies on."""

import contextlib

import numpy as np

from toolkit.datasets import _errors
from toolkit.datasets._rows import Padded, Rows


def _concatenated(self, indices, keys):
    found = self.gather(indices, {k: "" if self.spec[k].dtype == object else 0 for k in keys})
    for key, (values, lengths) in found.items():
        if self.spec[key].has_time:
            found[key] = Padded(values[np.arange(values.shape[1]) < lengths[:, None]], lengths)
    return found


if not hasattr(Rows, "concatenated"):
    Rows.concatenated = _concatenated
if not hasattr(_errors, "excusing"):
    _errors.excusing = lambda tags: contextlib.nullcontext()
