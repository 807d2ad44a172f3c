"""Random corpora, in memory and as HDF files."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

ORDERING = "laplace:.1000"
CLASSES = 10_000
PLACES = {"data": "inputs", "classes": "targets/data/classes"}
# RETURNN's writer chunks `inputs` by its first sequence's size, and labels by 1,024.
LABEL_CHUNK = (1024,)
_FRAMES_PER_WRITE = 23 * 117 * 20  # Whole chunks.


@dataclass(frozen=True)
class Corpus:
    """`count` sequences of tokens, or of features if `dim` is given, each with 5 to 60 labels."""

    count: int
    shortest: int
    longest: int
    dim: int | None
    max_frames: int
    chunks: tuple[int, ...] | None = None

    def scaled(self, factor: float) -> "Corpus":
        return replace(self, count=max(round(self.count * factor), 100))

    @cached_property
    def lengths(self) -> dict[str, Array]:
        rng = np.random.default_rng(0)
        return {
            "data": rng.integers(self.shortest, self.longest + 1, self.count),
            "classes": rng.integers(5, 61, self.count),
        }

    @cached_property
    def starts(self) -> dict[str, Array]:
        return {key: np.cumsum(lengths) - lengths for key, lengths in self.lengths.items()}

    def write(self, path: Path, *, first_tag: int = 0) -> Path:
        """Write RETURNN's layout with h5py, block by block, so that any size fits in memory."""
        rng = np.random.default_rng(1)
        with h5py.File(path, "w") as h5:
            for key, place in PLACES.items():
                frame = (self.dim,) if self.dim and key == "data" else ()
                total = int(self.lengths[key].sum())
                shape = (min(total, _FRAMES_PER_WRITE), *frame)
                block = (
                    rng.random(shape, np.float32)
                    if frame
                    else rng.integers(CLASSES, size=shape, dtype=np.int32)
                )
                chunks = self.chunks and (self.chunks if key == "data" else LABEL_CHUNK)
                maxshape = chunks and (None,) * len(chunks)
                stored = h5.create_dataset(
                    place, (total, *frame), block.dtype, chunks=chunks, maxshape=maxshape
                )
                for at in range(0, total, len(block)):
                    stored[at : at + len(block)] = block[: total - at]
            h5["seqLengths"] = np.stack(list(self.lengths.values()), axis=1).astype(np.int32)
            tags = np.char.add(b"seq-", (np.arange(self.count) + first_tag).astype("S8"))
            h5["seqTags"] = tags.astype(h5py.string_dtype()) if self.chunks else tags
            h5.attrs["inputPattSize"] = self.dim or CLASSES
            h5.create_group("targets/size").attrs["classes"] = [CLASSES, 1]
            h5["targets/labels/classes"] = [b"dummy-label"]
        return path


TOKENS = Corpus(200_000, 5, 60, None, max_frames=4_000)
SPEECH = Corpus(1_500, 100, 1_200, 80, max_frames=20_000)


def read_all(path: Path) -> dict[str, Array]:
    with h5py.File(path) as h5:
        return {key: h5[place][:] for key, place in PLACES.items()}
