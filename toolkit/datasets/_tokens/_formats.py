"""Where the tokens lie in each kind of file, and what it says about their documents."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._bytes import PinnedFile
from toolkit.datasets._bytes._npy import NPY_MAGIC, read_npy_header

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
# The magic, the version, the dtype's code, and the numbers of sequences and of document bounds.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
# The magic, the version, and the number of tokens.
_LLMC_HEADER = struct.Struct("<iii1012x")
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_HEAD_BYTES = 1 << 14
_COMPRESSED = (b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


class Spans(NamedTuple):
    """Sequences in a file: each one's first byte, and its number of tokens."""

    starts: Indices
    lengths: Indices


@dataclass(frozen=True)
class TokenFile:
    """`count` tokens from the byte `start` on, and their documents if the file marks any."""

    file: PinnedFile
    dtype: np.dtype[Any]
    start: int
    count: int
    documents: Spans | None = None


def open_tokens(
    file: PinnedFile, index: PinnedFile | None, dtype: np.dtype[Any] | None
) -> TokenFile:
    """Recognize a file by its index or its header. Only one that has neither needs `dtype`."""
    tokens = _megatron(file, index) if index else _by_header(file, dtype)
    if dtype is not None and tokens.dtype.name != dtype.name:
        raise file.error(
            f"dtype is {dtype.name}, but the file says that it holds {tokens.dtype.name}. "
            "Leave dtype out."
        )
    return tokens


def _by_header(file: PinnedFile, dtype: np.dtype[Any] | None) -> TokenFile:
    (head,) = file.read_ranges([0], [min(file.size, _HEAD_BYTES)])
    if head.startswith(NPY_MAGIC):
        return _npy(file, head)
    if len(head) >= 4 and int.from_bytes(head[:4], "little") in _LLMC_DTYPES:
        return _llmc(file, head)
    if head.startswith(_MEGATRON_MAGIC):
        raise file.error("this is a Megatron index. Name it NAME.idx, beside its NAME.bin.")
    if head.startswith(_COMPRESSED) and file.name.lower().endswith((".gz", ".zst", ".zip", ".npz")):
        raise file.error("expected tokens that can be read in place. Unpack the file.")
    if dtype is None:
        raise file.error(
            "it has no header and no .idx beside it, so nothing tells how wide a token is. Pass "
            "dtype: 'uint16' for nanoGPT's files, often 'uint32' for larger vocabularies."
        )
    if file.size % dtype.itemsize:
        raise file.error(
            f"expected whole tokens of {dtype.itemsize} bytes ({dtype.name}), found {file.size} "
            "bytes. It is truncated, or dtype is wrong."
        )
    return TokenFile(file, dtype, 0, file.size // dtype.itemsize)


def _npy(file: PinnedFile, head: bytes) -> TokenFile:
    try:
        shape, is_fortran, dtype, start = read_npy_header(head, file.size)
    except ValueError as error:
        raise file.error(f"expected a whole .npy file of numbers: {error}.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_fortran and len(shape) == 2):
        order = " in Fortran's order" * is_fortran
        raise file.error(
            "expected whole numbers, end to end or with one sequence in each row; found "
            f"{dtype} of shape {shape}{order}."
        )
    count, documents = int(np.prod(shape)), None
    if len(shape) == 2 and count:
        starts = start + np.arange(shape[0]) * (shape[1] * dtype.itemsize)
        documents = Spans(starts, np.full(shape[0], shape[1]))
    return TokenFile(file, dtype, start, count, documents)


def _llmc(file: PinnedFile, head: bytes) -> TokenFile:
    magic, _, count = _LLMC_HEADER.unpack_from(head.ljust(_LLMC_HEADER.size, b"\0"))
    dtype = np.dtype(_LLMC_DTYPES[magic])
    size = _LLMC_HEADER.size + count * dtype.itemsize
    if count < 0 or file.size != size:
        raise file.error(
            f"its llm.c header promises {count} tokens, which take {size} bytes, but the file has "
            f"{file.size}. It is truncated or damaged."
        )
    return TokenFile(file, dtype, _LLMC_HEADER.size, count)


def _megatron(file: PinnedFile, index: PinnedFile) -> TokenFile:
    dtype, lengths, starts, bounds = _read_index(index)
    ends = starts + lengths * dtype.itemsize
    damaged = "The index is damaged."
    if (lengths < 0).any() or (starts < 0).any() or (ends < 0).any():
        raise index.error(f"expected lengths and offsets of 0 or more. {damaged}")
    if (end := int(ends.max(initial=0))) != file.size:
        raise file.error(
            f"its index {index.name!r} describes {end} bytes, but it has {file.size}. One of the "
            "two is truncated or damaged, or they do not belong together."
        )
    if (starts[1:] < ends[:-1]).any() or (starts % dtype.itemsize).any():
        raise index.error(f"expected sequences that follow each other, found overlaps. {damaged}")
    if not len(bounds) or bounds[0] or bounds[-1] != len(lengths) or (np.diff(bounds) < 0).any():
        raise index.error(f"expected document bounds that rise from 0 to {len(lengths)}. {damaged}")
    # A document is one or more sequences, such as its sentences.
    after_gap = np.flatnonzero(starts[1:] != ends[:-1]) + 1
    if not np.isin(after_gap, bounds).all():
        raise index.error(f"expected no gaps inside a document. {damaged}")
    totals = np.concatenate([[0], lengths.cumsum()])
    documents = Spans(np.append(starts, end)[bounds[:-1]], np.diff(totals[bounds]))
    return TokenFile(file, dtype, 0, end // dtype.itemsize, documents)


def _read_index(index: PinnedFile) -> tuple[np.dtype[Any], Indices, Indices, Indices]:
    with index.opened() as descriptor:
        head = index.read(descriptor, 0, min(index.size, _MEGATRON_HEADER.size))
    if not head.startswith(_MEGATRON_MAGIC) or len(head) < _MEGATRON_HEADER.size:
        raise index.error(
            f"expected Megatron's index, whose header starts with {_MEGATRON_MAGIC!r}; found "
            f"{head[:9]!r} in a file of {index.size} bytes."
        )
    _, version, code, count, bounds = _MEGATRON_HEADER.unpack(head)
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise index.error(
            f"expected version 1 and a dtype code from 1 to 8, found version {version} and {code}."
        )
    size = len(head) + 12 * count + 8 * bounds
    if index.size not in (size, size + count):  # A multimodal index ends in one byte a sequence.
        raise index.error(
            f"its {count} sequences and {bounds} document bounds take {size} bytes, but it has "
            f"{index.size}. It is truncated or damaged."
        )
    with open(index.path, "rb") as stored:
        stored.seek(len(head))

        def read(dtype: str, items: int) -> Array:
            return np.fromfile(stored, dtype, items).astype(np.int64, copy=False)

        arrays = read("<i4", count), read("<i8", count), read("<i8", bounds)
    index.check()
    return np.dtype(_MEGATRON_DTYPES[code]), *arrays
