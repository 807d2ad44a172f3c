"""Importing Lingvo's `hyperparams` without TensorFlow, for the benchmark and the peer tests.

Unpack its wheel, and name that folder in LINGVO_PATH:

    pip install --no-deps --target DIR --python-version 3.10 --only-binary :all: lingvo==0.14.2
"""

import importlib
import os
import sys
import types
from pathlib import Path


def import_hyperparams():
    if "LINGVO_PATH" not in os.environ:
        raise SystemExit(__doc__)
    root = Path(os.environ["LINGVO_PATH"], "lingvo")
    stand_ins = {
        "lingvo": {"__path__": [str(root)]},
        "lingvo.core": {"__path__": [str(root / "core")]},
        "lingvo.compat": {"Tensor": type("Tensor", (), {}), "DType": type("DType", (), {})},
        "lingvo.core.symbolic": {"Symbol": type("Symbol", (), {}), "IsExpr": lambda value: False},
    }
    for name, members in stand_ins.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
    return importlib.import_module("lingvo.core.hyperparams")
