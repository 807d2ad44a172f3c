import copy
import dataclasses
import functools
import importlib
import inspect
import pickle

import pytest

from toolkit import ToolkitError
from toolkit.registry import Registry


class Base:
    def __init__(self, size, *, dropout=0.1):
        self.size, self.dropout = size, dropout


class Encoder(Base):
    def __init__(self, dim=4, **options):
        super().__init__(**options)
        self.dim = dim


class FixedSize(Encoder):
    def __init__(self, **options):
        self.verbose = options.pop("verbose", False)
        Encoder.__init__(self, size=3, **options)


class Hoarder(Base):
    def __init__(self, **options):
        super().__init__(1)
        self.options = options


@pytest.fixture
def registry():
    return Registry({cls.__name__: cls for cls in (Encoder, FixedSize, Hoarder)})


def test_every_way_to_register_returns_the_builder():
    registry = Registry()

    @registry.register
    def bare(): ...

    @registry.register()
    def called(): ...

    @registry.register("named")
    def other(): ...

    registry.register("direct", Base)
    registry.register(module=Encoder)
    expected = {"bare": bare, "called": called, "named": other, "direct": Base, "Encoder": Encoder}
    assert registry == expected
    assert list(registry.query()) == list(expected)
    assert isinstance(registry, dict)


def test_a_dict_builds_and_stays_unchanged(registry):
    config = {"class": "Encoder", "size": 2, "dim": 8}
    assert registry.build(config, dropout=0.5).dropout == 0.5
    assert config == {"class": "Encoder", "size": 2, "dim": 8}
    with pytest.raises(KeyError, match="needs the key 'class'"):
        registry.build({"size": 2})


def test_a_builder_may_have_an_argument_called_name():
    assert Registry({"echo": lambda name: name}).build("echo", name="x") == "x"


def test_an_unknown_name_suggests_close_names_and_other_registries(registry):
    losses = Registry({"Focal": Base}, name="test_losses")
    with pytest.raises(KeyError, match="Did you mean 'Encoder'") as caught:
        registry.get("encodr")
    assert isinstance(caught.value, ToolkitError)
    with pytest.raises(KeyError, match=f"{losses.name}' has it"):
        registry.build("Focal")
    assert registry.get("Focal", None) is None


@pytest.mark.parametrize("error", [KeyError("inner"), TypeError("inner"), SystemExit(2)])
def test_an_error_in_a_builder_comes_out_as_itself_with_a_note(error):
    def fail(width):
        raise error

    with pytest.raises(type(error)) as caught:
        Registry({"fail": fail}).build("fail", width=7)
    assert caught.value is error
    assert "'fail'" in error.__notes__[0]
    assert "width=7" in error.__notes__[0]


def test_a_note_does_not_show_a_secret_argument():
    registry = Registry({"fail": lambda password, api_key: 1 / 0})
    with pytest.raises(ZeroDivisionError) as caught:
        registry.build("fail", "hunter2", api_key="hunter2")
    assert "hunter2" not in caught.value.__notes__[0]


def test_arguments_are_checked_up_to_the_base_classes(registry):
    with pytest.raises(TypeError, match=r"(?s)'dropuot'.*'dropout'.*'size' is missing.*dim=4"):
        registry.build("Encoder", dropuot=0.2)
    with pytest.raises(TypeError, match="Too many positional"):
        registry.build("Encoder", 1, 2, size=1)


def test_what_a_subclass_supplies_or_takes_out_is_understood(registry):
    built = registry.build("FixedSize", verbose=True, dropout=0.3)
    assert (built.size, built.verbose, built.dropout) == (3, True, 0.3)
    with pytest.raises(ToolkitError, match="no argument 'size'"):
        registry.build("FixedSize", size=5)


def test_options_that_are_not_passed_up_may_be_anything(registry):
    assert registry.build("Hoarder", anything=1).options == {"anything": 1}


def test_a_second_object_gives_both_places_even_without_asserts(python, write):
    script = write(
        "twice.py",
        """
        from toolkit.registry import MODELS
        @MODELS.register()
        class Net: ...
        @MODELS.register()
        class Net: ...
        """,
    )
    last_line = python("-O", script).stderr.splitlines()[-1]
    assert "AssertionError" in last_line
    assert "twice.py:2" in last_line
    assert "twice.py:4" in last_line


def test_a_loop_that_reuses_a_name_is_a_conflict():
    registry = Registry()

    def add(dim):
        registry.register("net", functools.partial(Encoder, dim=dim))

    add(1)
    add(1)
    with pytest.raises(AssertionError, match="force_overwrite"):
        add(2)
    registry.register("net", Base, force_overwrite=True)
    assert registry["net"] is Base


def test_an_edited_cell_replaces_its_definition():
    notebook = {"registry": Registry(), "__name__": "__main__"}
    for number in (1, 2):
        cell = "\n" * number + f"@registry.register()\nclass Net:\n    version = {number}"
        exec(compile(cell, f"<cell {number}>", "exec"), notebook)
    assert notebook["registry"]["Net"].version == 2


def test_a_reloaded_module_replaces_its_definition(write, monkeypatch, tmp_path):
    write("reload_home.py", "from toolkit.registry import Registry\nNETS = Registry()")
    write("reload_nets.py", "from reload_home import NETS\n@NETS.register\nclass Net: ...")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("reload_nets")
    first = module.Net
    importlib.reload(module)
    assert module.NETS["Net"] is module.Net is not first


def test_the_place_is_known_however_an_entry_arrives():
    line = inspect.currentframe().f_lineno
    registry = Registry({"a": Base})
    registry["b"] = Base
    registry.update(c=Base)
    registry.register("d", "json:loads")
    assert registry.query_details() == {n: (__file__, line + i) for i, n in enumerate("abcd", 1)}
    assert list(registry.query_details(["b"])) == ["b"]


def test_a_lazy_entry_waits_for_its_first_use_and_may_register_itself(python, write):
    write("heavy.py", "from toolkit.registry import MODELS\n@MODELS.register\nclass Big: ...")
    code = """
import sys
from toolkit.registry import MODELS
MODELS.register("Big", "heavy:Big")
print("Big" in MODELS, list(MODELS.query_details()), "heavy" in sys.modules)
print(type(MODELS.build("Big")).__name__, dict(MODELS)["Big"].__module__)
"""
    assert python("-c", code).stdout == "True ['Big'] False\nBig heavy\n"


def test_a_malformed_lazy_entry_is_refused_at_once():
    with pytest.raises(ValueError, match=r"pkg\.mod:attr"):
        Registry().register("x", "json.loads")


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_a_copy_has_the_entries_and_their_places(clone):
    registry = Registry({"loads": "json:loads", "broken": "no_such_module:x"})
    cloned = clone(registry)
    assert cloned.query_details() == registry.query_details()
    assert cloned.build("loads", "[1]") == [1]
    del cloned["loads"]
    assert "loads" in registry


def test_a_registry_without_a_name_is_mentioned_by_the_place_of_its_entry(registry):
    policies = Registry({"Sarsa": Base})
    file, line = policies.query_details()["Sarsa"]
    with pytest.raises(KeyError) as caught:
        registry.build("Sarsa")
    assert f"Another registry has it, registered at {file}:{line}" in str(caught.value)


def test_merging_registries_imports_nothing_and_keeps_the_places():
    source = Registry({"broken": "no_such_module:x"})
    merged = Registry()
    merged |= source
    merged |= {"loads": "json:loads"}
    assert merged.build("loads", "1") == 1
    assert merged.query_details("broken") == source.query_details()
    assert Registry(source).query_details() == source.query_details()


def make_class(size):
    class Net:
        def width(self):
            return size

    return Net


@pytest.mark.parametrize(
    "make",
    [
        make_class,
        lambda size: type("Net", (), {"__module__": f"project_{size}"}),
        lambda size: (lambda sizes: lambda: sizes)([size]),
        lambda size: (lambda: 1, lambda: 2)[size],
        Base,
    ],
)
def test_one_statement_may_repeat_a_builder_but_not_bring_another(make):
    registry = Registry()

    def add(size):
        registry.register("net", make(size))

    add(0)
    add(0)
    with pytest.raises(AssertionError, match="registered twice"):
        add(1)


def test_an_edited_cell_may_register_through_a_helper():
    registry = Registry()
    notebook = {"add": lambda builder: registry.register(builder), "__name__": "__main__"}
    for number in (1, 2):
        exec(f"@add\ndef net(dim={number}): return dim", notebook)
    assert registry.build("net") == 2


class Passing(Base):
    def __init__(self, *args, **options):
        self.text = """
further left than def"""
        self.has_dropout = "dropout" in options
        super().__init__(*args, **options)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [((), {}, "'size' is missing"), ((1, 2), {}, "Too many"), ((1,), {"dropuot": 0}, "'dropout'")],
)
def test_positional_arguments_are_followed_up_too(args, kwargs, message):
    registry = Registry({"Passing": Passing})
    assert registry.build("Passing", 3).size == registry.build("Passing", size=3).size == 3
    with pytest.raises(ToolkitError, match=message):
        registry.build("Passing", *args, **kwargs)


def test_a_decorator_may_add_an_option():
    def inner(size):
        return size

    @functools.wraps(inner)
    def scaled(*args, scale=1, **kwargs):
        return scale * inner(*args, **kwargs)

    registry = Registry({"scaled": scaled})
    assert registry.build("scaled", size=2, scale=3) == 6
    with pytest.raises(ToolkitError, match="Did you mean 'scale'"):
        registry.build("scaled", size=2, scael=3)


def test_an_exception_that_takes_no_note_comes_out_as_itself():
    @dataclasses.dataclass(frozen=True)
    class Refusal(Exception): ...

    def fail():
        raise Refusal

    with pytest.raises(Refusal):
        Registry({"fail": fail}).build("fail")


def test_entries_and_the_name_to_build_may_be_keywords():
    registry = Registry(default=int, name=dict)
    assert (registry["default"], registry.name) == (int, None)
    assert registry.build(obj_type="name", size=2) == {"size": 2}
    assert registry.build("name", obj_type=1) == {"obj_type": 1}


def test_a_registry_with_a_built_in_name_stands_beside_the_built_in_one(python):
    code = """if True:
        from toolkit import params
        from toolkit.registry import MODELS, Registry
        MODELS.update(ours=int, both=int)
        own = Registry({"theirs": str, "both": str}, name="models")
        print(*(params.of(n).cls.__name__ for n in ("ours", "models/ours", "models/theirs")))
        params.of("both")
    """
    result = python("-c", code)
    assert result.stdout == "int int str\n"
    assert "two registries that are called 'models'" in result.stderr
