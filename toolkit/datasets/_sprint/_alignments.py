"""Alignments in RASR's caches: an allophone state for each frame, tied to a label."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit._errors import ToolkitTypeError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._bytes import FilePath, read_numbered_lines, shown
from toolkit.datasets._text._label_files import read_symbol_list

_START = b"\x0e\0\0\0flow-alignment"
_HEADER = struct.Struct(f"<{len(_START)}s4x8sI")  # The type, the encoding, the number of frames.
_WEIGHTED = 1 << 31  # In the place of that number, together with a version.
_FULL_WEIGHTS = {1: b"\xff\xff", 2: struct.pack("<f", 1)}
# A state's id is its allophone's line, with the number of the state above these bits.
_ALLOPHONE_BITS = 26
_MOST_STATES = 1 << (32 - _ALLOPHONE_BITS)
_NO_LABEL = -1


class Labeling:
    """The label of each allophone state. The arguments are the keys of `allophone_labeling`."""

    def __init__(
        self,
        *,
        silence_phone: str,
        allophone_file: FilePath,
        phoneme_file: FilePath | None = None,
        state_tying_file: FilePath | None = None,
        verbose_out: Any = None,
    ) -> None:
        lines = read_numbered_lines(allophone_file, dataset=None)
        self._allophones = [line for _, line in lines if not line.startswith("#")]
        if (silence := f"{silence_phone}{{#+#}}@i@f") not in self._allophones:
            problem = f"expected the allophone {silence!r}, found none. Check silence_phone."
            raise DataError(problem, file=shown(allophone_file))
        names = None
        if state_tying_file:
            self._file = shown(state_tying_file)
            self._labels, count = self._tied(state_tying_file)
        elif phoneme_file:
            self._file = shown(phoneme_file)
            names, ids = read_symbol_list(phoneme_file, characters=False)
            phones = [ids.get(each.partition("{")[0], _NO_LABEL) for each in self._allophones]
            self._labels, count = np.broadcast_to(phones, (6, len(phones))), len(names)
        else:
            raise ToolkitTypeError("allophone_labeling needs a state_tying_file or a phoneme_file.")
        dtype = np.int8 if count < 1 << 7 else np.int16 if count < 1 << 15 else np.int32
        self.spec = Spec(dtype, (None,), count, names)

    def parse(self, content: bytes) -> Array:
        """Return the labels of one entry."""
        states, allophones = np.divmod(_read_states(content), 1 << _ALLOPHONE_BITS)
        if (highest := allophones.max(initial=0)) >= len(self._allophones):
            raise DataError(
                f"it has the allophone number {highest}, but allophone_file lists only "
                f"{len(self._allophones)}. Use the file that the alignment was made with."
            )
        most = len(self._labels) - 1
        labels = np.where(states > most, _NO_LABEL, self._labels[states.clip(max=most), allophones])
        if len(untied := np.flatnonzero(labels == _NO_LABEL)):
            state = f"{self._allophones[allophones[untied[0]]]}.{states[untied[0]]}"
            raise DataError(
                f"frame {untied[0]} is {state!r}, for which {self._file!r} has no label."
            )
        return labels.astype(self.spec.dtype)

    def _tied(self, path: FilePath) -> tuple[Indices, int]:
        numbers = {name: number for number, name in enumerate(self._allophones)}
        tying = {}
        for line, text in read_numbered_lines(path, dataset=None):
            name, *rest = text.split()
            allophone, _, state = name.rpartition(".")
            label = rest[0] if len(rest) == 1 else ""
            are_numbers = all(each.isdecimal() and len(each) < 10 for each in (state, label))
            if not are_numbers or int(state) >= _MOST_STATES:
                problem = f"expected 'ALLOPHONE.STATE LABEL', found {text!r:.100}."
                raise DataError(problem, file=self._file, line=line)
            tying[int(state), allophone] = int(label)
        if not tying:
            raise DataError("expected a state in each line, found an empty file.", file=self._file)
        labels = np.full((max(tying)[0] + 1, len(self._allophones)), _NO_LABEL)
        for (number, allophone), tied in tying.items():
            if allophone in numbers:
                labels[number, numbers[allophone]] = tied
        return labels, max(tying.values()) + 1


def _read_states(content: bytes) -> Indices:
    """Return each frame's state."""
    if not content:
        return np.empty(0, np.int64)
    if not content.startswith(_START):
        raise DataError(f"expected an alignment, found an entry {content[4:18]!r}.")
    try:
        _, encoding, size = _HEADER.unpack_from(content)
        if encoding not in (b"ALIGNRLE", b"AALPHRLE"):
            raise DataError(f"expected the encoding ALIGNRLE or AALPHRLE, found {encoding!r}.")
        if size < _WEIGHTED:
            return np.array(_plain(content, size), np.int64)
        return np.array(_weighted(content, _FULL_WEIGHTS[size - _WEIGHTED]), np.int64)
    except (struct.error, KeyError, StopIteration):
        raise DataError("its alignment is truncated or damaged.") from None


def _plain(content: bytes, size: int) -> list[int]:
    """A signed byte n is followed by n states, by one that lasts -n frames, or if 0 by a time."""
    states: list[int] = []
    at = _HEADER.size
    while len(states) < size:
        (run,) = struct.unpack_from("b", content, at)
        numbers = struct.unpack_from(f"<{max(run, 1)}I", content, at + 1)
        at += 1 + 4 * len(numbers)
        if run:
            states += numbers * max(-run, 1)
        elif numbers[0] != len(states):
            raise _not_one_per_frame(len(states))
    if len(states) > size:
        raise DataError(f"its alignment promises {size} frames, but has {len(states)}.")
    return states


def _weighted(content: bytes, full_weight: bytes) -> list[int]:
    """Each frame has twice its number of states, plus 1 if a time follows; then weighted states."""
    rest = iter(content[_HEADER.size :])
    states: list[int] = []
    for frame in range(_packed(rest)):
        count, has_time = divmod(_packed(rest), 2)
        if count != 1 or (has_time and _packed(rest) != frame):
            raise _not_one_per_frame(frame)
        states.append(_packed(rest))
        if bytes([next(rest) for _ in full_weight]) != full_weight:
            raise _not_one_per_frame(frame)
    return states


def _packed(rest: Iterator[int]) -> int:
    """Read seven bits from each byte, lowest first, until a byte lacks its top bit."""
    number = 0
    for shift in range(0, 35, 7):
        number |= ((byte := next(rest)) & 0x7F) << shift
        if byte < 0x80:
            return number
    raise DataError("its alignment is damaged: a number has more than 32 bits.")


def _not_one_per_frame(frame: int) -> DataError:
    return DataError(
        f"expected one state of weight 1 in each frame, but frame {frame} has none, several or a "
        "lower weight. Soft alignments cannot be read as labels."
    )
