"""References to other settings, and arithmetic on them."""

from collections.abc import Callable
from typing import Any

from toolkit._errors import ToolkitTypeError
from toolkit.params._values import Deferred, split_key


def _arithmetic(symbol: str, *, reflected: bool = False) -> Callable[["Ref", Any], "Ref"]:
    def method(self: "Ref", other: Any) -> "Ref":
        return Ref(symbol, other, self) if reflected else Ref(symbol, self, other)

    return method


class Ref(Deferred):
    """An expression: `ref` of a path, `text` that joins its operands, or `+ - * / //`."""

    __slots__ = ("operands", "operator")
    __array_ufunc__ = None  # So that `np.float32(2) * ref(...)` is left to us.

    def __init__(self, operator: str, *operands: Any) -> None:
        self.operator = operator
        self.operands = operands

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("/"), _arithmetic("/", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)

    def __neg__(self) -> "Ref":
        return Ref("*", -1, self)

    def __bool__(self) -> bool:
        raise ToolkitTypeError(
            f"{self!r} has no value yet, so it is neither true nor false. "
            "Read the setting through its tree, or decide inside the target."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.operator, *self.operands)

    def __repr__(self) -> str:
        return self.spell(repr)

    def spell(self, spell_value: Callable[[Any], str]) -> str:
        if self.operator.isidentifier():
            return f"{self.operator}({', '.join(map(spell_value, self.operands))})"
        left, right = (
            f"({spell_value(operand)})"
            if isinstance(operand, Ref) and not operand.operator.isidentifier()
            else spell_value(operand)
            for operand in self.operands
        )
        return f"{left} {self.operator} {right}"


def ref(path: str) -> Any:
    """Return a value that follows another setting. It takes `+ - * / //`.

    A reference to a node gives the very object that the node builds, so it is how to share one.

    Args:
        path: A key from the root (`"model.dim"`), from the node that holds the reference
            (`".dim"`), or from that node's parent (`"..dim"`).
    """
    if not isinstance(path, str):
        raise ToolkitTypeError(f"ref() takes a key, such as 'model.dim'; found {path!r}.")
    split_key(path.lstrip("."))
    return Ref("ref", path)
