"""mypy and pyright flag each line that ends with `# wrong`, and no other."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import toolkit

CONFIG = """
import functools
from collections.abc import Callable
from typing import Unpack, overload

from toolkit import params
from toolkit.datasets import Dataset, DatasetOptions, DummyDataset, HDFDataset, Loader
from toolkit.datasets import HDFDatset  # wrong
from toolkit.params import lazy
from toolkit.registry import DATASETS

@DATASETS.register()
class Own(Dataset):
    def __init__(self, part: str = "train", **options: Unpack[DatasetOptions]) -> None:
        super().__init__(**options)

class Block:
    @overload
    def __init__(self, dim: int) -> None: ...
    @overload
    def __init__(self, *, like: str) -> None: ...
    def __init__(self, dim: int = 1, *, like: str = "") -> None: ...

class Model:
    def __init__(self, blocks: list[Block]) -> None: ...

def small(dim: int = 8) -> Model: return Model([])
def adam(weights: object, lr: float = 0.1) -> None: ...
def train(model: Model, loader: Loader, optimizer: Callable[..., object], device=None) -> None: ...
def unannotated(model: Model, epochs: int = 1): ...

def config() -> params.Params:
    named = params.of("Own", part="dev")
    named.part = "test"
    return lazy(train)(
        lazy(Model)([lazy(Block)(params.ref("dim")), lazy(Block)(like="a"), params.of(Block)]),
        loader=lazy(Loader)(named, batch_size=8),
        optimizer=params.partial(adam, lr=0.1),
    )

def good() -> None:
    lazy(Loader)(lazy(Own)(seq_ordering="random", name="a"), batch_size=8)
    lazy(Loader)(lazy("Own")(part="dev"), batch_size=8)
    lazy(train)(lazy(small)(), params.of("Loader"), functools.partial(adam, lr=1)).Instantiate()
    lazy(unannotated)(lazy(small)(dim=4))
    params.of(Model, blocks=[]).Set(blocks=[]).Override("blocks=[]").Instantiate()

def bad(model: Model, loader: Loader) -> None:
    lazy(train)(model, loader, adam, epoch=3)  # wrong
    lazy(train)(model, loader)  # wrong
    lazy(train)(lazy(Block)(3), loader, adam)  # wrong
    lazy(train)(model, lazy(small)(), adam)  # wrong
    lazy(train)(lazy(small)(dim="big"), loader, adam)  # wrong
    lazy(train)(lazy(Model)([lazy(Block)(dmi=3)]), loader, adam)  # wrong
    lazy(train)(model, loader, functools.partial(adam, lr="0.1"))  # wrong
    lazy(unannotated)(model, epochs="3")  # wrong
    lazy(Loader)(lazy(Own)(), batchsize=8)  # wrong
    lazy(Loader)(lazy(Own)(seq_order="random"))  # wrong
    lazy(Loader)(lazy(HDFDataset)("a.hdf", partition_epoch="2"))  # wrong
    DummyDataset(2, 3, 10, shuffle=True)  # wrong
    params.of(Model).Instantiate().blocs  # wrong
"""
WRONG = {number for number, line in enumerate(CONFIG.splitlines()) if line.endswith("# wrong")}
# No line above depends on these, and reading them takes most of the time.
UNRELATED = (
    "torch jax pyarrow pandas scipy librosa PIL h5py fsspec rich typer transformers datasets"
)
UNRELATED = UNRELATED.split()
HOME = str(Path(toolkit.__file__).parent.parent)


def test_mypy(python, write):
    pytest.importorskip("mypy")
    skipped = ",".join(f"{name}.*" for name in UNRELATED)
    write("mypy.ini", f"[mypy]\ncache_dir = {os.devnull}\n[mypy-{skipped}]\nfollow_imports = skip")
    done = python("-m", "mypy", write("a.py", CONFIG), env={"PYTHONPATH": HOME})
    assert set(map(int, re.findall(r"a\.py:(\d+): error", done.stdout))) == WRONG, done.stdout


def test_pyright(python, write):
    """Nothing is downloaded: the package holds pyright, and its extra `nodejs` holds Node."""
    pytest.importorskip("pyright")
    write("a.py", CONFIG)
    paths = os.pathsep.join([HOME, os.getenv("PYTHONPATH", "")])
    command = ["-m", "pyright", "--outputjson", "--pythonpath", sys.executable, "a.py"]
    found = json.loads(python(*command, env={"PYTHONPATH": paths}).stdout)["generalDiagnostics"]
    errors = {one["range"]["start"]["line"] + 1: one["message"] for one in found}
    assert set(errors) == WRONG, errors
