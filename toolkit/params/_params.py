"""`Params`, with Lingvo's methods under Lingvo's names, and the functions that make one.

What is slow to import is imported by the method that uses it.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, Self, TypeVar, overload

from toolkit._errors import (
    ToolkitAssertionError,
    ToolkitAttributeError,
    ToolkitError,
    ToolkitTypeError,
    ToolkitValueError,
)
from toolkit.params._node import (
    CALLS,
    DEEPLY_FROZEN,
    FROZEN,
    INSTANTIABLE,
    OF,
    PARTIAL,
    PLAIN,
    RESERVED,
    Node,
    Tree,
)
from toolkit.params._origins import Origin, calling_origin
from toolkit.params._settings import (
    CopyFieldsTo,
    Reader,
    Transaction,
    locate,
    read,
    require_setting,
    set_at,
    set_setting,
)
from toolkit.params._spelling import is_equal
from toolkit.params._values import ATOMS, UNSET, is_simple, map_leaves, split_key

Built = TypeVar("Built")
Visitor = Callable[[str, Any], Any]

# CamelCase is kept for methods, present and future.
_is_name = re.compile(r"(?![A-Z][a-z])[A-Za-z_][A-Za-z0-9_]*").fullmatch


class Params(Tree, kinds=(PLAIN,)):
    """A tree of named settings, read and set as attributes.

    Methods take keys such as `model.layers[0].dim`. Those that Lingvo's `Params` has keep its
    names, text and kinds of exception.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __init__(self) -> None:
        Node(self, PLAIN)

    def Define(self, name: str, default_value: Any, description: str) -> None:
        """Add a setting, which takes values of any type. Unlike in Lingvo, `T_max` is a name."""
        node = self._node
        if not isinstance(name, str):
            raise ToolkitAssertionError(f"A setting's name is a string; found {name!r}.")
        is_name = (name.isidentifier() and name.islower() and name.isascii()) or _is_name(name)
        if node.frozen or name in node.values or name in RESERVED or not is_name:
            _refuse_definition(node, name)
        frame = sys._getframe(1)
        origin = (frame.f_code, frame.f_lasti)
        if type(default_value) in ATOMS:
            node.values[name] = node.ready[name] = default_value
            node.history[name] = (default_value, origin, True, None)
        elif is_simple(default_value) and node.kind not in CALLS:
            node.values[name] = node.ready[name] = default_value
            node.history[name] = (type(default_value)(default_value), origin, True, None)
        else:
            node.assign(name, default_value, origin, default=True)
        node.help[name] = description

    def Set(self, /, **kwargs: Any) -> Self:
        """Set several settings, all or none. Keys reach into nodes, lists and dicts."""
        origin = calling_origin()
        with Transaction() as edit:
            for key, value in kwargs.items():
                self._node.require_thawed(key)
                spot = locate(self._node, split_key(key))
                if len(kwargs) > 1:  # One assignment alone cannot fail halfway.
                    edit.touch(spot.node)
                set_at(spot, value, origin)
        return self

    def Get(self, name: str) -> Any:
        """Return the value at a key, which may have dots and indices."""
        *path, last = steps = split_key(name)
        owner = Reader().holder(self._node, steps) if path else self._node
        return Reader().at(self._node, steps) if owner is None else read(owner, last)

    def ParamIsSet(self, key: str) -> bool:
        """Tell whether a key has a value other than None."""
        steps = split_key(key)
        owner = Reader().holder(self._node, steps)
        is_unset = owner is not None and owner.values.get(steps[-1]) is UNSET
        return not is_unset and self.Get(key) is not None

    def Delete(self, *args: str) -> Self:
        """Remove settings, all or none. An argument of a target goes back to its default."""
        with Transaction() as edit:
            for key in args:
                self._node.require_thawed(key)
                spot = locate(self._node, split_key(key))
                if spot.indices:
                    raise ToolkitAttributeError(f"{key} is not a setting that can be deleted.")
                edit.delete(spot)
        return self

    def IterParams(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of each setting of this node that has a value."""
        node = self._node
        for name in list(node.values):
            if node.values.get(name, UNSET) is not UNSET:
                try:
                    value = read(node, name)
                except ToolkitError:  # Code that is missing, or a reference that leads nowhere yet.
                    value = node.values[name]
                yield name, value

    def GetKeys(self) -> list[str]:
        """Return the names of this node's settings, in their order."""
        return list(self._node.values)

    def Freeze(self, deep: bool = False) -> None:
        """Refuse changes to this node; with `deep`, also to its children, lists and dicts."""
        self._node.frozen = max(self._node.frozen, FROZEN)
        for _, node in self._node.walk() if deep else ():
            node.frozen = DEEPLY_FROZEN

    def IsImmutable(self) -> bool:
        """Tell whether this node is frozen."""
        return bool(self._node.frozen)

    def MergeCommonKeysFrom(self, other: "Params") -> Self:
        """Take from `other` the settings that both nodes have."""
        return CopyFieldsTo(other, self, ignore_unknown_keys=True)

    def Visit(
        self, visit_fn: Visitor, enter_fn: Visitor | None = None, exit_fn: Visitor | None = None
    ) -> None:
        """Call `visit_fn(key, value)` on each leaf, and on whatever `enter_fn` declines."""
        from toolkit.params._formats._lingvo_writer import visit

        visit("", self, visit_fn, enter_fn, exit_fn)

    def Override(self, *items: str) -> Self:
        """Apply `"key=value"` strings, all or none, as the command line does.

        A string is split at its first `=`. The value is read by the setting's annotation, or else
        by its default's type. With neither, as in a plain YAML mapping, the present value's type
        counts, but `0.5` or `1.0` over a whole number is a float. Only an annotation or quotes
        make `true` or `false` text.

        | Type | Example | Rule |
        |---|---|---|
        | `str` | `init=ck/epoch=3.ckpt`, `name=007` | The text as it stands. |
        | `bool` | `amp=no` | `true/false`, `yes/no`, `on/off` or `1/0`, in any case. |
        | `int` | `steps=1e3` | `1.5` is an error. |
        | Tuple, list, dict | `files=[a.hdf,b.hdf]`, `weights={ctc: 0.3}` | Each item by its type. |
        | Enum, class, dtype | `mode=FAST`, `act=torch.nn.GELU`, `dtype=float16` | By name. |
        | Optional | `steps=None` | Also `null`. |
        | Union | `batches=1`, `batches=1.0` | The type that the text spells, if the union has it. |
        | Any but `str` | `hidden=${model.dim}`, `hidden=4*ref('.dim')` | A reference. |
        | Unknown | `x=off`, `x='no'`, `x=[de,no]` | What it looks like: here a bool, then text. |

        Keys reach into lists and dicts: `layers[0].dim` or `layers.0.dim`, and `weights.ctc`. `*`
        matches within one step, and `**` any number of steps. A pattern that matches nothing is an
        error. A pattern never puts a number or a word in place of a node: it passes over one that
        has a match inside, as `**.valid=0.1` does a loader `valid`, and is refused for any other.

        `+key=value` adds a setting, `++key=value` adds or replaces one, and `~key` deletes a
        setting or an item; a deleted argument goes back to its default. Without a `+`, a key must
        exist, also in a dict and for a target that takes `**kwargs`.

        A dict's key may have dots or be a number (`rates.encoder.norm=0.1`, `weights.3=2`). A new
        one gets the type that the annotation or the other keys have. If it could also be a misspelt
        way to a deeper key, write it in brackets: `+rates[decoder.norm]=0.1`.

        `cls` swaps a target, wherever it stands among the items. Settings that were set and that
        the new target takes stay, and a warning names the others.
        """
        if items:
            from toolkit.params._override import override

            override(self._node, items)
        return self

    def Origins(self, path: str) -> list[Origin]:
        """Return every assignment to a setting, oldest first, each with `value` and `where`."""
        node, name, _ = locate(self._node, split_key(path))
        require_setting(node, name)
        return [Origin(v, where) for v, where, _ in node.assignments(name) if v is not UNSET]

    def ToDict(self, flat: bool = False, *, with_secrets: bool = False) -> dict[str, Any]:
        """Return the values as JSON can hold them; `flat` gives one entry for each key.

        It is meant for trackers, so credentials are `<hidden>` unless `with_secrets`.
        """
        from toolkit.params._views import to_dict

        return to_dict(self._node, flat=flat, with_secrets=with_secrets)

    @overload
    def ToText(
        self, include_types: Literal[False] = False, separator: str = ":", *, lossless: bool = False
    ) -> str: ...
    @overload
    def ToText(
        self, include_types: Literal[True], separator: str = ":"
    ) -> tuple[str, dict[str, str]]: ...
    def ToText(
        self, include_types: bool = False, separator: str = ":", *, lossless: bool = False
    ) -> Any:
        """Return one line for each key: Lingvo's text, or with `lossless` one that reads back.

        Both hold credentials, which `str`, `ToDict` and `TextDiff` hide. Lingvo's text cannot hold:

        - An empty list, tuple or node, which gets no line, or the length of a list of nodes.
        - Two `(name, Params)` pairs of one name. This warns, and `FromText` refuses those lines.
        - Arrays, sets, bytes, paths, NumPy scalars and other objects. `FromText` refuses them,
          unless the text is also a fine value for what it replaces, as `set` is for a string.
        - The difference between a node and a dict inside a mixed list, unless the list that it
          replaces shows it.
        - The difference between None or a class and the strings `'NoneType'` and `'type/...'`,
          inside a list or dict.
        """
        if not lossless:
            from toolkit.params._formats._lingvo_writer import to_text

            return to_text(self._node, include_types, separator)
        if include_types or separator != ":":
            raise ToolkitValueError("Lossless text has its own types and separator; pass neither.")
        from toolkit.params._formats._saving import lossless_text

        return lossless_text(self)

    def FromText(self, text: str, type_overrides: Mapping[str, str] | None = None) -> Self:
        """Set the keys that either kind of text names, all or none.

        What a text does not mention stays, unless the text is a whole tree's: it has types, or five
        or more sorted lines that set everything else. Such a text shortens a list of nodes, is
        refused with the line to add if it lacks a list, and gets a warning if it lacks a node.

        Unlike Lingvo, this reads `scale=2.0`, and over a None the value that the text spells.
        """
        from toolkit.params._formats._lingvo_reader import merge_text

        merge_text(self._node, text, type_overrides or {}, calling_origin())
        return self

    def ToTextWithTypes(self) -> str:
        """Return `ToText()`, two empty lines, and the type of each key."""
        text, types = self.ToText(include_types=True)
        return text + "\n\n" + "".join(f"{key} : {name}\n" for key, name in sorted(types.items()))

    def FromTextWithTypes(self, text: str) -> Self:
        """Read what `ToTextWithTypes` wrote."""
        from toolkit.params._formats._lingvo_reader import merge_text

        merge_text(self._node, text, None, calling_origin())
        return self

    def TextDiff(self, other: "Params") -> str:
        """Return the differences: `>` marks this tree's values, and `<` the other's."""
        from toolkit.params._formats._lingvo_writer import text_diff
        from toolkit.params._formats._saving import shown

        return shown(text_diff(self, other), self, other)

    def ToProto(self) -> Any:
        """Return a `Hyperparam` message that Lingvo reads, and `FromProto` reads exactly.

        It takes any value, as Lingvo's does, and warns of one that cannot be saved.
        """
        from toolkit.params._formats._saving import lenient_proto

        return lenient_proto(self)

    @classmethod
    def FromProto(cls, param_pb: Any) -> "Params":
        """Return the tree in a `Hyperparam` message, ours or Lingvo's.

        Ours gives back exactly what Lingvo's refuses, such as arrays, sets and dicts with number
        keys. If a value could not be saved, or Lingvo stored its `repr`, the rest loads, so that it
        can be shown or the value replaced. Building is then a `ValueError` that names the key.
        """
        from toolkit.params._formats._messages import from_bytes

        tree: Params = from_bytes(param_pb.SerializeToString(), calling_origin())
        return tree

    def __getattr__(self, name: str) -> Any:
        # Tools probe for such names, and must not get a target imported by that.
        if name == "_node" or (name.startswith("_") and name not in self._node.values):
            raise ToolkitAttributeError(name)
        return read(self._node, name)

    def __setattr__(self, name: str, value: Any) -> None:
        frame = sys._getframe(1)
        set_setting(self._node, name, value, (frame.f_code, frame.f_lasti))

    def __delattr__(self, name: str) -> None:
        self.Delete(name)

    def __dir__(self) -> list[str]:
        return sorted(self._node.values)

    def __contains__(self, name: object) -> bool:
        return name in self._node.values

    def __len__(self) -> int:
        return len(self._node.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and is_equal(self, other)

    def __str__(self) -> str:
        from toolkit.params._formats._lingvo_writer import to_block
        from toolkit.params._formats._saving import shown

        return shown(to_block(self._node, 0), self)

    def __repr__(self) -> str:
        from toolkit.params._formats._lingvo_writer import summary

        return summary(self._node)

    def __copy__(self) -> Self:
        twin: Self = self._node.copy(deep=False)
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.Copy()

    def __getstate__(self) -> tuple[Any, ...]:
        from toolkit.params._placeholder import state_of

        return state_of(self._node)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        from toolkit.params._placeholder import restore

        restore(self, state)


class InstantiableParams(Params, Generic[Built], kinds=(INSTANTIABLE, *CALLS)):
    """A node with a target, `cls`, as `of`, `partial` and `lazy` make it.

    Made directly, it is Lingvo's kind of node, whose class takes the node itself.
    """

    __slots__ = ()

    def __init__(self, cls: Callable[..., Built] | None = None) -> None:
        node = Node(self, INSTANTIABLE)
        node.assign("cls", cls, calling_origin(), default=True)
        node.help["cls"] = "The class that these settings are for."

    def Instantiate(self, /, **kwargs: Any) -> Built:
        """Build the object. `kwargs` go to the target as they are, and win over settings.

        A node made by `of` is checked as a whole, builds its children, and calls its target with
        plain values. Any other calls `cls(self, **kwargs)`.

        A missing argument, a cycle of references or one that leads nowhere fails before anything
        is built. A target's own error passes through, with a note of the node's key and of where
        its values were set.
        """
        from toolkit.params._calls import instantiate

        built: Built = instantiate(self, kwargs)
        return built


def _refuse_definition(node: Node, name: str) -> None:
    node.require_thawed(name)
    if name in node.values:
        raise ToolkitAttributeError(f"Parameter {name} is already defined")
    raise ToolkitValueError(
        f'Attribute name string invalid: "{name}". Use letters, digits and underscores; '
        "names such as Copy, with a capital and then a small letter, are kept for methods."
    )


# Pickles and type names then hold the public name.
Params.__module__ = InstantiableParams.__module__ = "toolkit.params"


# Nodes whose settings are the arguments of a class or function.


Arguments = ParamSpec("Arguments")
Class = TypeVar("Class", bound=type)

if TYPE_CHECKING:
    import typing_extensions  # Type checkers bring their own; a `default` needs Python 3.13.

    # A default applies where the target says nothing: it is a name, or it returns None.
    Named = typing_extensions.TypeVar("Named", default=Any)
    Result = typing_extensions.TypeVar("Result", default=InstantiableParams[None])

    class Call(InstantiableParams[Built], Any):  # type: ignore[misc]
        """A node that may also stand for any argument of a `lazy` call."""


def of(target: "Callable[..., Named] | str", /, **values: Any) -> "Call[Named]":
    """Return a node whose settings are the arguments of `target`, and which builds that call.

    A wrong name or type fails on the line that sets it. A list does for a tuple, and a string for
    a `Path`. An argument without an annotation, or with one that cannot be resolved, takes
    anything. `*args` is a setting of that name: `of(torch.nn.Sequential, args=[...])`. Where one
    `@overload` names what an `__init__(*args, **kwargs)` takes, as in `torch.nn.GRU`, its
    arguments are the settings.

    A default factory of a dataclass, an attrs class or a pydantic model gives the setting its
    value. One that needs the other arguments, or makes what cannot be saved, is left to the
    target, and the setting has no value until then.

    A node that is put in a second place is copied, so `[layer] * 6` is six layers. To share one
    object, use `ref`.

    Args:
        target: A class or function, a registered name (`"datasets/HDFDataset"` if two registries
            have it), or an import path. It is the node's setting `cls`.
        **values: Settings that differ from the target's defaults.
    """
    return _call(OF, target, (), values)  # type: ignore[no-any-return]


def partial(target: Callable[..., Any] | str, /, **values: Any) -> "Call[Any]":
    """As `of`, but the node builds a `functools.partial`, so arguments may be left open."""
    return _call(PARTIAL, target, (), values)  # type: ignore[no-any-return]


# A class is returned as itself, which keeps the overloads of its `__init__`.
@overload
def lazy(target: Class, /) -> Class: ...
@overload
def lazy(target: "Callable[Arguments, Result | None]", /) -> "Callable[Arguments, Result]": ...
@overload
def lazy(target: str, /) -> "Callable[..., Call[Any]]": ...
def lazy(target: Any, /) -> Any:
    """Write `of(target, ...)` as the call itself, which editors complete and type checkers check.

    `lazy(Encoder)(dim=64)` is the node `of(Encoder, dim=64)`, but to a type checker it is an
    `Encoder`. The call of a function that returns None, as a training does, has a node's own type.
    An argument that is given by position becomes the setting of its name. A `functools.partial`
    among the arguments, which type checkers check too, becomes a `partial` node.

    Args:
        target: As for `of`.
    """
    return lambda *args, **values: _written_call(OF, target, args, values)


def _written_call(kind: str, target: Any, args: tuple[Any, ...], values: dict[str, Any]) -> Any:
    def as_node(leaf: Any) -> Any:
        if type(leaf) is functools.partial:
            return _written_call(PARTIAL, leaf.func, leaf.args, leaf.keywords)
        return leaf

    return _call(kind, target, *map_leaves((args, values), as_node))


def _call(kind: str, target: Any, args: tuple[Any, ...], values: dict[str, Any]) -> Any:
    from toolkit.params._binding import by_name, new_call

    if "cls" in values:
        raise ToolkitTypeError("'cls' is the key of the target, so no argument can be set by it.")
    node = new_call(kind, target, calling_origin())
    return node.tree.Set(**by_name(node, args, values) if args else values)


# Opening and saving a config, whatever kind of file it is in.


def load(path: str | os.PathLike[str], *overrides: str) -> Params:
    """Read a config, and apply `"key=value"` overrides.

    **Python.** The file is imported as a module, with its folder on `sys.path`. If its name is
    another module's (`random.py`) or has a dot, the module is called `config_random`. Its
    `config()` is called, or with `file.py:large` its `large()`. A function that needs one argument
    is a variant: it changes, or returns anew, the tree of `config()` or of the name before it, as
    in `file.py:large+noisy`.

    **Other files run no code.** Targets, enums and other values that need an import stay
    placeholders, equal by name, until they are read, overridden, checked or built. A run finds its
    code through the config file that it was made from, also after both have moved together.

    **YAML 1.2, JSON and TOML** are UTF-8. A byte order mark, CRLF and comments (in JSON too) change
    nothing, an empty file is an empty config, and a duplicate key is an error. A mapping without
    `class` reaches a target as a dict; outside any target it is a node. Values take their
    argument's type when the target is imported: a list becomes a tuple, a string a path or an enum,
    `None` None where a string will not do, and a dict's key `"1"` a number where it must be one.

    - `from` may stand in any mapping, and name a saved `.txt` or `.pb`, but no `.py`. If a file
      changes an inherited `class`, settings that the new one lacks are dropped with a warning.
    - `${a.b}` may stand inside a string, `${.b}` starts at its own node, and `\\${` is plain text.
    - `${oc.env:NAME}` is read when the file is loaded, and as a whole argument takes its type.
      Without a value or a default, it is an error when it is read or built.
    - `???` under `_partial_` is left for the call.
    - `no`, `off`, `yes` and `on` without quotes are bools, as are these, `false` and `true` from
      the environment. They are text where the argument's annotation or default says so, and else in
      a list of other text or over an inherited text. To be sure, write `'no'` or
      `!!str ${oc.env:LANGUAGE}`. One without a type that goes into a string is refused.

    **A YAML file with a `defaults` list** is composed by Hydra, with its folder as the config
    folder. Hydra reads the other files, as YAML 1.1, where only an argument's type makes a bare
    `no` text.

    - Keys with `*`, `[...]` or a final `cls` are not Hydra's. They are applied afterwards, as is a
      later key that such a pattern matches.
    - The resolvers are Hydra's, OmegaConf's and those that the process has registered. An
      interpolation without a value is an error only when it is read, checked or built.
    - `${a.b}` follows later overrides if it leads to a number, or to another plain value outside
      any `_target_`. Others are replaced by their values, so a link to a `_target_` builds a second
      object, as in Hydra.
    - A `pkg://` in `hydra.searchpath` is read as a folder, and not imported. Targets are also
      looked for in the folder above the config folder.
    - Under `_recursive_: false` the children are dicts that keep their `_target_`.
    - `class` and `import` have their meaning only if the root has a `class`; `from` has none.

    **Limits.** A YAML, JSON or TOML file may have 8 MiB, and a `.txt` or `.pb` 256 MiB. A config
    may have 128 levels and 1,000,000 values, with aliases and inherited files written out. It may
    inherit from 1,000 files, 32 in one chain. With Hydra they apply to the primary file and to the
    result.

    Args:
        path: A `.py`, `.yaml`, `.yml`, `.json` or `.toml` file; a saved `.txt` or `.pb`, ours or
            Lingvo's; or a run's folder, whose `params.pb` is read, or else its `params.txt`.
        *overrides: As for `Params.Override`. A file with a `defaults` list takes Hydra's too.
    """
    from toolkit.params._code import read_config
    from toolkit.params._formats._config_files import ConfigFile

    found, rest = read_config(ConfigFile(path), overrides)
    tree: Params = found
    return tree.Override(*rest)


def save(tree: Params, path: str | os.PathLike[str]) -> None:
    """Write every setting, exactly: to a `.txt`, or to a `.pb`, which also holds the origins.

    Both give back the value and the type of: None, numbers, strings and bytes; lists, tuples,
    dicts, sets, ranges, `OrderedDict` and `deque`; paths, dates, `Decimal` and `Fraction`; enums,
    dataclasses, namedtuples, pydantic models and protobuf messages; NumPy arrays, scalars and
    dtypes; torch dtypes and devices; importable classes and functions, and partials of them; and
    references. Credentials are written too.

    For anything else, such as a lambda, the error names the key and nothing is written. Only a
    target's own default may be such a value: it comes from the target again. Otherwise saved values
    win over today's defaults, and an argument that was added since takes its default. In a part of
    a tree, references to the rest are saved as their values.
    """
    from toolkit.params._formats._saving import save_exactly

    save_exactly(tree, path)
