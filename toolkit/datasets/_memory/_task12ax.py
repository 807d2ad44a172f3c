"""The 12AX working-memory task."""

import math
from typing import Any

import numpy as np

from toolkit.datasets._base._spec import Array, Spec
from toolkit.datasets._memory._generating import GeneratingDataset
from toolkit.datasets._order import Order

_SYMBOLS = "123ABCXYZ"
_TARGETS = ("1AX", "2BY")


class Task12AXDataset(GeneratingDataset):
    """A memory task: answer R to an X after A while the last digit was 1, or to a Y after B
    while it was 2, and L to everything else.

    "data" holds 10 to 99 symbols of "123ABCXYZ", one-hot; "classes" holds the answers.

    Args:
        num_seqs: Sequences per epoch; infinite by default. Each epoch has new ones.
    """

    _varies_by_epoch = True

    def __init__(self, num_seqs: int | float | None = math.inf, **options: Any) -> None:
        answers = {"classes": Spec("int32", (None,), labels=("L", "R"))}
        super().__init__(len(_SYMBOLS), None, num_seqs, spec=answers, **options)

    def _generate(self, epoch: int, order: Order, index: int) -> dict[str, Array]:
        # RETURNN's generator and order of draws, so that the sequences are the same.
        text = _symbols(np.random.RandomState((order.seed(epoch), index)))
        one_hot = np.eye(len(_SYMBOLS), dtype=np.float32)[list(map(_SYMBOLS.index, text))]
        return {"data": one_hot, "classes": _answers(text)}


def _symbols(random: np.random.RandomState) -> str:
    length = random.randint(10, 100)
    text = ("", "1", "2")[random.randint(3)]
    while len(text) < length:
        for chance, pieces in ((0.5, "12"), (0.9, ("AX", "BY"))):
            if random.random() < chance:
                text += pieces[random.randint(len(pieces))]
        while random.random() < 0.5:
            text += _SYMBOLS[random.randint(len(_SYMBOLS))]
    return text[:length]


def _answers(text: str) -> Array:
    answers = np.zeros(len(text), np.int32)
    digit = cue = ""
    for position, symbol in enumerate(text):
        answers[position] = digit + cue + symbol in _TARGETS
        digit = symbol if symbol in "12" else digit
        cue = {"A": "A", "B": "B", "X": "", "Y": ""}.get(symbol, cue)
    return answers
