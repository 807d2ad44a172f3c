"""The registry: a dict of builders that knows where each came from."""

import weakref
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

from toolkit._errors import (
    ToolkitAssertionError,
    ToolkitKeyError,
    ToolkitTypeError,
    ToolkitValueError,
    add_note,
    contextmanager,
    warn,
)
from toolkit._suggest import did_you_mean
from toolkit.registry._lazy import Contested, Lazy, entry_points
from toolkit.registry._site import Site, calling_site, is_redefinition

Builder = TypeVar("Builder", bound=Callable[..., Any])

_NO_DEFAULT: Any = object()
_MAX_NAMES_LISTED = 20
_ALL: "weakref.WeakValueDictionary[int, Registry]" = weakref.WeakValueDictionary()
_NAMED: "weakref.WeakValueDictionary[str, Registry]" = weakref.WeakValueDictionary()
# Apart from `_NAMED`, so that a user's registry of the same name stands beside ours.
_BUILT_IN: "dict[str, Registry]" = {}


class Registry(dict[str, Any]):
    """A dict of builders: classes or functions, by name.

    An unknown name is a `KeyError`, with close names and any other registry that has it. A lazy
    entry or a plug-in that fails to import is an `ImportError`, and other entries still work. A
    plug-in cannot replace a name that is registered; the attempt gets a warning.

    A registry with the name of a built-in one stands beside it: configs find the entries of both,
    and an entry that both have is an error. Of two of yours with one name, configs see the later.

    Args:
        entries: Builders, or `"pkg.mod:attr"` paths, to start with.
        name: Lets configs find the entries, and installed packages add to them through the
            entry-point group `toolkit.<name>`.
        **more: Further entries, as for a `dict`.
    """

    # dict's own methods would pass lazy entries and plug-ins by.
    if not TYPE_CHECKING:
        keys, values, items = Mapping.keys, Mapping.values, Mapping.items
        setdefault, popitem = MutableMapping.setdefault, MutableMapping.popitem
        __eq__, __ne__ = Mapping.__eq__, object.__ne__

    def __init__(
        self,
        entries: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None,
        *,
        name: str | None = None,
        **more: Any,
    ) -> None:
        if callable(name):
            more, name = {**more, "name": name}, None
        self.name = name
        self._sites: dict[str, Site] = {}
        self._plugins_pending = name is not None
        self.update(entries or {}, **more)
        _ALL[id(self)] = self
        if name is not None:
            _NAMED[name] = self

    @overload
    def register(
        self, module_name: str | None = None, module: None = None, force_overwrite: bool = False
    ) -> Callable[[Builder], Builder]: ...
    @overload
    def register(
        self, module_name: Builder, module: None = None, force_overwrite: bool = False
    ) -> Builder: ...
    @overload
    def register(
        self, module_name: str | None = None, module: Any = ..., force_overwrite: bool = False
    ) -> Any: ...
    def register(
        self, module_name: Any = None, module: Any = None, force_overwrite: bool = False
    ) -> Any:
        """Add a builder, by a call or as a decorator with or without parentheses.

        A second object under one name is an `AssertionError` with both places, also under
        `python -O`. So is a loop or a factory that gives one name to builders made from different
        values. Running the same definition again, as in a notebook, replaces the first quietly, as
        do `registry[name] = builder` and `update`.

        Args:
            module_name: The entry's name; by default the builder's own.
            module: The builder, or a `"pkg.mod:attr"` path to import at first use.
            force_overwrite: Replace another object that has this name.
        """
        site = calling_site()
        if module is None and callable(module_name):
            module_name, module = None, module_name

        def add(builder: Builder) -> Builder:
            self._add(module_name, builder, site, overwrite=force_overwrite)
            return builder

        return add if module is None else add(module)

    def build(
        self, name: str | Mapping[str, Any] = _NO_DEFAULT, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Check the arguments against the builder's signature, then call it.

        `name` may also be a dict, `{"class": name, **kwargs}`, which is left unchanged. As in
        DI-engine, it may be given as `obj_type=`.

        A wrong or missing argument is a `TypeError` before the call. The builder's own exception
        passes through, with a note on what was built with which arguments.

        Arguments are checked through `*args` and `**options` up to the base classes, by reading the
        source of `__init__`. If that is missing, or does more with `options` than pass it up and
        read, set or `pop` fixed keys, any keyword is let through. A decorator may supply arguments,
        so a decorated builder is not checked for missing ones.
        """
        from toolkit.registry._signature import check_arguments, describe_arguments

        if name is _NO_DEFAULT:
            if "obj_type" not in kwargs:
                raise ToolkitTypeError("build() takes the name to build first, or as obj_type=.")
            name = kwargs.pop("obj_type")
        if isinstance(name, Mapping):
            kwargs = {**name, **kwargs}
            if "class" not in kwargs:
                raise ToolkitKeyError(
                    f"A dict for {self._title} needs the key 'class', with the name to build; "
                    f"found the keys {list(kwargs)}."
                )
            name = kwargs.pop("class")
        builder = self[name] if isinstance(name, str) or not callable(name) else name
        check_arguments(builder, args, kwargs, label=str(getattr(name, "__name__", name)))
        try:
            return builder(*args, **kwargs)
        except BaseException as error:
            site = f", registered at {self._sites[name]}" if name in self._sites else ""
            given = describe_arguments(builder, args, kwargs)
            add_note(error, f"While building {name!r} from {self._title}{site}, with {given}")
            raise

    def get(self, module_name: str, default: Any = _NO_DEFAULT) -> Any:
        """Return a builder. Unlike a dict, raise for an unknown name unless given a `default`."""
        if default is not _NO_DEFAULT and module_name not in self:
            return default
        return self[module_name]

    def query(self) -> KeysView[str]:
        """Return the registered names."""
        return self.keys()

    def query_details(self, aliases: Iterable[str] | None = None) -> dict[str, tuple[str, int]]:
        """Return the file and line at which each name, or each of `aliases`, was registered."""
        names = self if aliases is None else [aliases] if isinstance(aliases, str) else aliases
        sites = {name: self._require(name) for name in names}
        return {name: (site.file, site.line) for name, site in sites.items()}

    def copy(self) -> "Registry":
        """Return an unnamed registry with the same entries, importing none of them."""
        return Registry(self)

    def update(self, entries: Any = (), /, **more: Any) -> None:
        """Add or replace entries. Those of another registry stay lazy, and keep their sites."""
        if isinstance(entries, Registry):
            entries._find_plugins()
            dict.update(self, dict.items(entries))
            self._sites.update(entries._sites)
            entries = ()
        MutableMapping.update(self, entries, **more)

    def __ior__(self, entries: Any) -> "Registry":  # type: ignore[override, misc]
        self.update(entries)
        return self

    def pop(self, name: str, default: Any = _NO_DEFAULT) -> Any:
        builder = self.get(name, default)
        if name in self:
            del self[name]
        return builder

    def clear(self) -> None:
        self._plugins_pending = False
        self._sites.clear()
        dict.clear(self)

    def __reduce__(self) -> tuple[Any, ...]:
        self._find_plugins()
        sites = {name: Site(site.file, site.line) for name, site in self._sites.items()}
        return _restore, (dict(dict.items(self)), sites)

    def __getitem__(self, name: str) -> Any:
        site, builder = self._require(name), dict.__getitem__(self, name)
        if isinstance(builder, Lazy):
            # The path stays in place: its module may be reloaded, or register the name itself.
            return builder.load(f"{name!r} of {self._title} ({site})")
        return builder

    def __setitem__(self, name: str, builder: Any) -> None:
        self._add(name, builder, calling_site(), overwrite=True)

    def __delitem__(self, name: str) -> None:
        self._require(name)
        dict.__delitem__(self, name)
        del self._sites[name]

    def __contains__(self, name: object) -> bool:
        if name not in self._sites:
            self._find_plugins()
        return name in self._sites

    def __iter__(self) -> Iterator[str]:
        self._find_plugins()
        return iter(list(self._sites))  # A copy: importing a lazy entry may register more.

    def __len__(self) -> int:
        self._find_plugins()
        return len(self._sites)

    def __repr__(self) -> str:
        return f"Registry({list(self._sites)}, name={self.name!r})"

    @property
    def _title(self) -> str:
        return "the registry" if self.name is None else f"the registry {self.name!r}"

    def _add(self, name: object, builder: Any, site: Site, *, overwrite: bool) -> None:
        if isinstance(builder, str):
            builder = Lazy.parse(builder)
        if name is None:
            lazy = isinstance(builder, Lazy)
            name = builder.attribute if lazy else getattr(builder, "__name__", None)
        if not isinstance(name, str):
            raise ToolkitTypeError(
                f"An entry of {self._title} needs a string as its name; found {name!r}. "
                "Write register('name', builder)."
            )
        if not overwrite and (conflict := self._conflict(name, builder, site)):
            raise conflict
        dict.__setitem__(self, name, builder)
        self._sites[name] = site

    def _conflict(self, name: str, builder: object, site: Site) -> Exception | None:
        first = self._sites.get(name)
        if first is None or is_redefinition(dict.__getitem__(self, name), first, builder, site):
            return None
        return ToolkitAssertionError(
            f"{name!r} is registered twice in {self._title}: first at {first}, then at {site}. "
            "Rename one, or pass force_overwrite=True to replace the first."
        )

    def _find_plugins(self) -> None:
        # Reading every installed package's metadata is slow, so it waits for a miss or a listing.
        if not self._plugins_pending:
            return
        self._plugins_pending = False
        registered = set(self._sites)
        for name, lazy, file, line in entry_points(f"toolkit.{self.name}"):
            site = Site(file, line)
            conflict = self._conflict(name, lazy, site)
            if name not in registered:
                entry = Contested(lazy.path, conflict) if conflict else lazy
                self._add(name, entry, site, overwrite=True)
            elif conflict:
                warn(
                    f"The plug-in {lazy.provider} declares {name!r} at {site}, but {self._title} "
                    f"keeps the one registered at {self._sites[name]}."
                )

    def _require(self, name: object) -> Site:
        if not isinstance(name, str):
            raise ToolkitKeyError(f"Names in {self._title} are strings; found {name!r}.")
        if name in self:
            return self._sites[name]
        close = did_you_mean(name, self)
        elsewhere = _elsewhere(name)
        hint = close + elsewhere or " Is the module that registers it imported?"
        if not close and 0 < len(self) <= _MAX_NAMES_LISTED:
            hint += f" Registered: {', '.join(sorted(self))}."
        raise ToolkitKeyError(f"{name!r} is not in {self._title}.{hint}")


def _elsewhere(name: str) -> str:
    """Say which registries have `name`. One without a name is known by where it got the entry."""
    if named := [title for title, other in named_registries() if name in other]:
        return "".join(f" The registry {title!r} has it." for title in named)
    sites = [other._sites[name] for other in list(_ALL.values()) if name in other._sites]
    return f" Another registry has it, registered at {sites[-1]}." if sites else ""


def built_in(name: str, entries: Mapping[str, str] | None = None) -> Registry:
    """Make one of the toolkit's own registries."""
    registry = _BUILT_IN[name] = Registry(entries, name=name)
    del _NAMED[name]
    return registry


def named_registries() -> list[tuple[str, Registry]]:
    """Return the registries in which configs can find entries. Two may have one name."""
    return [*_BUILT_IN.items(), *_NAMED.items()]


def registry_with(name: str) -> tuple[Registry, str] | None:
    """Return the registry and the entry that a config means by `entry` or `registry/entry`."""
    prefix, _, entry = name.partition("/")
    candidates = [(title, one) for title, one in named_registries() if entry and title == prefix]
    owners = [(title, one) for title, one in candidates if entry in one] or candidates[:1]
    if not candidates:
        entry = name
        owners = [(title, one) for title, one in named_registries() if name in one]
    titles = sorted({title for title, _ in owners})
    if len(titles) > 1:
        choices = " or ".join(repr(f"{title}/{name}") for title in titles)
        raise ToolkitValueError(f"{name!r} is in several registries. Write {choices}.")
    if len(owners) > 1 and owners[0][1][entry] is not owners[1][1][entry]:
        ours, theirs = (one._sites[entry] for _, one in owners)
        raise ToolkitValueError(
            f"{entry!r} is in two registries that are called {titles[0]!r}: the toolkit's own "
            f"({ours}), and another ({theirs}). Give that registry another name."
        )
    return (owners[0][1], entry) if owners else None


def registered_path(name: str) -> Any:
    """Return what a name is registered as, without importing it: a builder, a path, or None."""
    registry, entry = registry_with(name) or ({}, name)
    builder = dict.get(registry, entry)
    return builder.path if isinstance(builder, Lazy) else builder


def registered_name(builder: object) -> str | None:
    """Return `registry/entry` for a builder, without importing any lazy entry."""
    for title, registry in named_registries():
        for entry, registered in dict.items(registry):
            if registered is builder:
                return f"{title}/{entry}"
    return None


@contextmanager
def temporary_registrations() -> Iterator[None]:
    """Undo, on leaving, whatever was added to the named registries inside."""
    named = dict(_NAMED)
    before = [
        (one, dict(dict.items(one)), dict(one._sites), one._plugins_pending)
        for _, one in named_registries()
    ]
    try:
        yield
    finally:
        _NAMED.clear()
        _NAMED.update(named)
        for one, entries, sites, plugins_pending in before:
            dict.clear(one)
            dict.update(one, entries)
            one._sites, one._plugins_pending = sites, plugins_pending


# Pickles name this function, `Site` and `Lazy` by their modules, so none of them may move.
def _restore(entries: dict[str, Any], sites: dict[str, Site]) -> Registry:
    registry = Registry()
    dict.update(registry, entries)
    registry._sites = sites
    return registry
