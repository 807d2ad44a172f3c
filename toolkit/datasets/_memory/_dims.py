"""RETURNN's way to declare keys: `input_dim` and `output_dim`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._options import whole_number
from toolkit.datasets._base._spec import Spec

OutputDim = int | Mapping[str, int | Sequence[int]]


class Dims(NamedTuple):
    """With `ndim` 1, `size` counts classes; otherwise it is the last axis."""

    size: int
    ndim: int

    def spec(self, *, dense: str, sparse: str) -> Spec:
        if self.ndim == 1:
            return Spec(sparse, (None,), self.num_classes)
        return Spec(dense, (None, self.size))

    @property
    def num_classes(self) -> int | None:
        """RETURNN writes 0 or 1 where it does not know."""
        return self.size if self.ndim == 1 and self.size > 1 else None


def declared_dims(
    input_dim: int | None,
    output_dim: OutputDim | None,
    *,
    dataset: str,
    max_ndim: int | None = None,
) -> dict[str, Dims]:
    dims = {}
    if input_dim is not None:
        dims["data"] = Dims(whole_number(input_dim, "input_dim", dataset=dataset, minimum=1), 2)
    if output_dim is None:
        return dims
    by_key = output_dim if isinstance(output_dim, Mapping) else {"classes": output_dim}
    for key, given in by_key.items():
        option = f"output_dim[{key!r}]"
        pair = given if isinstance(given, list | tuple) else (given, 2 if key == "data" else 1)
        numbers = [whole_number(number, option, dataset=dataset) for number in pair]
        if len(numbers) != 2 or (max_ndim and not (numbers[0] and 1 <= numbers[1] <= max_ndim)):
            raise ToolkitValueError(
                f"Dataset {dataset!r}: {option} must be [number of classes, 1] or "
                f"[feature dimension, 2]; found {given!r}."
            )
        dims[key] = Dims(*numbers)
    return dims
