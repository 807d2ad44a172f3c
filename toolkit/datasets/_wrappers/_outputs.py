"""The `map_outputs` option: `Spec`s, or the arguments of RETURNN's `Tensor`."""

from collections.abc import Mapping
from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit.datasets._base._spec import Spec, SpecsLike, as_specs

_TYPE_FIELDS = {"dims", "dim_tags", "shape", "dim", "sparse", "sparse_dim", "dtype"}
# These name axes or say how a model uses the key, which changes no array.
_OTHER_FIELDS = {
    "available_for_inference",
    "batch_dim_axis",
    "feature_dim",
    "feature_dim_axis",
    "name",
    "time_dim_axis",
    "vocab",
}


def output_specs(given: SpecsLike, *, who: str) -> dict[str, Spec]:
    if isinstance(given, Mapping):
        given = {
            key: _from_tensor(each, who) if _is_tensor(each) else each
            for key, each in given.items()
        }
    return as_specs(given, who=who)


def _is_tensor(fields: object) -> bool:
    if not isinstance(fields, Mapping):
        return False
    return bool(_TYPE_FIELDS & set(fields)) and set(fields) <= _TYPE_FIELDS | _OTHER_FIELDS


def _from_tensor(fields: Any, who: str) -> Spec:
    is_sparse = bool(fields.get("sparse")) or fields.get("sparse_dim") is not None
    size = _size(fields.get("sparse_dim") or fields.get("dim"))
    axes = fields.get("dims", fields.get("dim_tags", fields.get("shape")))
    if axes is None and size is None and not is_sparse:
        raise ToolkitValueError(f"{who} needs a shape, dims or a dim for each key; found {fields}.")
    if axes is None:
        axes = (None,) if is_sparse else (None, size)
    if isinstance(axes, list | tuple):
        axes = [_size(axis) for axis in axes if not _is_batch(axis)]
    dtype = fields.get("dtype") or ("int32" if is_sparse else "float32")
    return Spec(dtype, axes, size if is_sparse else None)


def _size(axis: Any) -> Any:
    """A `Dim` has a `dimension`, which is None where the size varies."""
    return getattr(axis, "dimension", axis)


def _is_batch(axis: Any) -> bool:
    return hasattr(axis, "is_batch_dim") and bool(axis.is_batch_dim())
