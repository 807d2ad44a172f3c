"""The tree of settings."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

from toolkit._errors import ToolkitAttributeError, ToolkitKeyError
from toolkit._suggest import did_you_mean
from toolkit.registry._registry import named_registries
from toolkit.registry._signature import full_signature


class Params:
    """A target and the settings to call it with."""

    def __init__(self, target: Callable[..., Any], values: dict[str, Any]) -> None:
        signature = full_signature(target)
        parameters = signature.parameters.values() if signature else ()
        self._target = target
        self._names = [parameter.name for parameter in parameters]
        self._values = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.Set(**values)

    def Set(self, **values: Any) -> "Params":
        for path, value in values.items():
            name, _, rest = path.partition(".")
            if name not in self._names:
                raise ToolkitAttributeError(
                    f"{self._target.__name__} has no setting {name!r}."
                    + did_you_mean(name, self._names)
                )
            if rest:
                self._values[name].Set(**{rest: value})
            else:
                self._values[name] = value
        return self

    def Override(self, *items: str) -> "Params":
        pairs = (item.partition("=") for item in items)
        return self.Set(**{key: ast.literal_eval(text) for key, _, text in pairs})

    def Instantiate(self, **more: Any) -> Any:
        built = {
            name: value.Instantiate() if isinstance(value, Params) else value
            for name, value in self._values.items()
        }
        return self._target(**built, **more)

    def ToText(self) -> str:
        return "".join(f"{key} : {value!r}\n" for key, value in sorted(self._leaves()))

    def _leaves(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._values.items():
            if isinstance(value, Params):
                yield from ((f"{name}.{key}", leaf) for key, leaf in value._leaves())
            else:
                yield name, value


def of(target: Callable[..., Any] | str, /, **values: Any) -> Params:
    """Return a node whose settings are the arguments of a callable or a registered name."""
    if not isinstance(target, str):
        return Params(target, values)
    for registry in named_registries().values():
        if target in registry:
            return Params(registry[target], values)
    raise ToolkitKeyError(f"No registry has {target!r}.")
