import importlib
import re
import sys

import numpy as np
import pytest

from toolkit import ToolkitError, diagnostics
from toolkit.diagnostics._api import failure_of


def test_a_frame_has_its_whole_statement_the_failing_part_and_the_values(report, tmp_path):
    text = report("""
        SCALE = 2.5

        class Meter:
            def mean(self, total, count):
                unused = 99
                return dict(
                    # a stray bracket (
                    mean=total / count,
                    scale=SCALE,
                )

        Meter().mean(12, 0)
    """)
    assert text.replace(str(tmp_path), "") == (
        "Traceback (most recent call last):\n"
        '  File "/program_0.py", line 12, in <module>\n'
        "    Meter().mean(12, 0)\n"
        '  File "/program_0.py", line 8, in Meter.mean\n'
        "    return dict(\n"
        "        # a stray bracket (\n"
        "        mean=total / count,\n"
        "             ^^^^^^^^^^^^^\n"
        "        scale=SCALE,\n"
        "    )\n"
        "      local  total = 12\n"
        "      local  count = 0\n"
        "      global SCALE = 2.5\n"
        "ZeroDivisionError: division by zero\n"
    )


def test_a_failing_part_of_several_lines_is_marked_in_the_margin(report):
    text = report("result = [\n    1,\n    int(\n        'x'),\n]")
    assert "        1,\n  >     int(\n  >         'x'),\n    ]\n" in text


def test_marks_allow_for_characters_of_several_bytes(report):
    assert "    x = 'é', 1 / 0\n             ^^^^^\n" in report("x = 'é', 1 / 0")


@pytest.mark.parametrize(
    "statement",
    [
        "if used / 0:\n    other",
        "if False:\n    other\nelif used / 0:\n    other",
        "if other: used / 0",
        "while used / 0:\n    other",
        "for other in used:\n    pass",
        "with used as other:\n    pass",
        "other; used / 0; other",
        "other = used / 0",
        "used /= 0",
        "del used[0]",
        "assert not used",
        "f'{0:{used}q}'",
        "@used\ndef function():\n    other",
        "def function(a=used / 0):\n    other",
        "class Child(used):\n    other",
        "try:\n    1 / 0\nexcept used:\n    other",
        "match 1:\n    case 0:\n        other\n    case 1 if used / 0:\n        other",
        "[other for other in [1] if used / 0][5]",
        "(lambda other: used / 0)(1)",
    ],
)
def test_only_the_names_of_the_failing_statement_are_shown(report, statement):
    text = report(statement, {"used": 123456, "other": 987654})
    assert "used = 123456" in text
    assert "987654" not in text


def test_a_very_long_statement_shows_the_lines_and_values_near_the_failure(report):
    names = {f"v{index}": 10_000 + index for index in range(500)}
    lines = [f"{name} / {0 if name == 'v300' else 1}," for name in names]
    text = report("x = [\n" + "\n".join(lines) + "\n]", names)
    assert "v300 / 0" in text
    assert "v300 = 10300" in text
    assert len(text) < 4000


def test_chains_reach_into_objects_and_containers(report):
    text = report("""
        import collections

        class Slotted:
            __slots__ = ("rate",)

        class Trainer:
            def step(self, rows, index):
                return (self.slotted.rate, self.__hidden, self.pair.right, rows[index]["x"],
                        rows[-1], self.table[1, 2], Trainer.limit, 1 / 0)
            limit = 66

        trainer = Trainer()
        trainer.slotted = Slotted()
        trainer.slotted.rate = 11
        trainer._Trainer__hidden = 22
        trainer.pair = collections.namedtuple("Pair", "left right")(0, 33)
        trainer.table = {(1, 2): 55}
        trainer.step([{"x": 44}, None], 0)
    """)
    for line in [
        "self.slotted.rate = 11",
        "self.__hidden = 22",
        "self.pair.right = 33",
        "rows[index]['x'] = 44",
        "rows[-1] = None",
        "self.table[1, 2] = 55",
        "Trainer.limit = 66",
    ]:
        assert line in text


@pytest.mark.parametrize(
    ("chain", "value"),
    [
        ("sizes[i * 2 - 1]", "1099"),
        ("sizes[-i]", "1050"),
        ("sizes[drawn]", "1070"),
        ("layers[f'block_{i}']", "'last'"),
        ("grid[i, 1]", repr(np.int16(101))),
        ("grid[:i, None, ...]", "ndarray(50, 1, 2) int16, range [0, 99]"),
    ],
)
def test_a_subscript_is_worked_out(report, chain, value):
    names = {"sizes": list(range(1000, 1100)), "i": 50, "drawn": np.int64(70)}
    names |= {"layers": {"block_50": "last"}, "grid": np.arange(200, dtype="int16").reshape(-1, 2)}
    assert f"global {chain} = {value}\n" in report(f"1 / 0, {chain}", names)


def test_working_out_a_subscript_runs_no_operator_of_the_programs(report):
    calls = []
    methods = dict.fromkeys(("__add__", "__index__", "__format__"), lambda *_: calls.append(1))
    odd = type("Odd", (), methods)()
    names = {"odd": odd, "part": slice(odd), "grid": np.ones(3), "table": {}}
    report("1 / 0, grid[odd + 1], grid[:odd], grid[odd], grid[part], table[f'{odd}']", names)
    assert calls == []


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        ("if loss > 9:\n  raise OSError", ["if loss > 9:", "  raise OSError"]),
        ("if loss > 9: raise OSError", ["if loss > 9: raise OSError"]),
        ("if 0: pass\nelif loss:\n  raise OSError", ["elif loss:", "  raise OSError"]),
        ("if loss:\n  a = 1\n  b = 2\n  raise OSError", ["if loss:", "  ...", "  raise OSError"]),
        (
            "if not loss:\n  pass\nelse:\n  raise OSError",
            ["if not loss:", "  ...", "else:", "  raise OSError"],
        ),
    ],
)
def test_a_raise_without_values_is_shown_under_its_condition(report, body, lines):
    shown = [line[4:] for line in report(body, {"loss": 12}).splitlines()[2:-1]]
    assert shown == [*lines, "  global loss = 12"]


@pytest.mark.parametrize("statement", ["raise OSError(step)", "raise OSError(1 / 0)", "1 / 0"])
def test_any_other_statement_is_shown_without_its_condition(report, statement):
    assert "loss" not in report(f"if loss:\n    {statement}", {"loss": 12, "step": 1})


def test_a_crash_is_the_same_crash_with_or_without_its_condition(failure):
    error = failure("if loss:\n    raise OSError(\n        'no')", loss=12)
    reports = diagnostics.capture(error), diagnostics.capture(error, with_vars=False)
    assert {failure_of(report).statement for report in reports} == {"raise OSError(\n    'no')"}


def test_none_of_the_programs_code_runs_but_repr(report):
    calls = []
    text = report(
        """
        import collections, functools

        class Meta(type):
            def __getattribute__(cls, name):
                calls.append(name)
                return super().__getattribute__(name)
            def __eq__(cls, other): calls.append("eq"); return cls is other
            def __hash__(cls): calls.append("hash"); return 1

        class Spy(metaclass=Meta):
            def __getattribute__(self, name): calls.append(name)
            def __getitem__(self, key): calls.append(key)
            def __len__(self): calls.append("len")
            def __iter__(self): calls.append("iter")
            def __bool__(self): calls.append("bool")
            def __hash__(self): calls.append("hash"); return 1

        class Lazy:
            __class__ = property(lambda self: calls.append("class"))
            __dict__ = property(lambda self: calls.append("dict"))
            size = property(lambda self: calls.append("size"))
            cached = functools.cached_property(lambda self: calls.append("cached"))
            def __getattr__(self, name): calls.append(name)

        class Rows(list):
            def __iter__(self): calls.append("iter")
            def __len__(self): calls.append("len")
            def __getitem__(self, key): calls.append(key)

        spy, lazy, rows, numbers = Spy(), Lazy(), Rows([5]), iter([1])
        counts = collections.defaultdict(lambda: calls.append("missing"))
        keyed = collections.OrderedDict({spy: 1})
        calls.clear()
        (1 / 0, spy.a, spy[0], lazy.size, lazy.cached, lazy.b, rows[0], counts["k"], keyed[spy],
         Spy.c, numbers)
        """,
        {"calls": calls},
    )
    assert calls == []
    assert "rows = Rows([5])" in text
    assert "spy = <Spy>" in text


NOISY = """
    import math

    class Meter:
        def update(self): pass

    def helper(): pass

    def step(meter):
        return 1 / 0, len, undefined, meter.update, math, helper, Meter

    step(Meter())
"""
NOISE = {
    "show_builtins": "builtin len = <function len>",
    "show_unknown_names": "undefined = <not found>",
    "show_bound_methods": "meter.update = <bound method program.Meter.update>",
    "show_modules": "math = <module math>",
    "show_functions": "helper = <function program.helper>",
    "show_classes": "Meter = <class program.Meter>",
}


@pytest.mark.parametrize("option", NOISE)
def test_each_kind_of_noise_has_an_option_that_brings_back_only_it(report, option):
    text = report(NOISY, **{option: True})
    assert [name for name, line in NOISE.items() if line in text] == [option]


def test_a_function_that_was_passed_in_is_not_noise(report):
    text = report("""
        def relu(x): return x
        def apply(activation): return activation(1) / 0
        apply(relu)
    """)
    assert "activation = <function program.relu>" in text
    assert "relu =" not in text


def test_a_misspelt_option_is_refused_with_a_suggestion():
    with pytest.raises(ToolkitError, match="Did you mean 'show_modules'"):
        diagnostics.capture(ValueError(), show_module=True)


def test_a_misspelt_name_gets_a_suggestion(report):
    assert "Did you mean 'learning_rate'?" in report("learning_rate = 1\nlearning_rat")
    assert "Did you mean 'append'?" in report("[].apend")
    assert "Did you forget to import 'json'?" in report("json.loads")


def test_a_frame_without_source_shows_its_variables(report):
    text = report("exec('def kernel(size): size / 0')\nkernel(123 * 1000)")
    assert re.search(r"in kernel\n +local  size = 123000", text)


def test_the_lines_of_an_edited_module_are_withheld_until_it_is_reloaded(write, monkeypatch):
    path = write("edited_model.py", "def forward(width):\n    return width / 0\n")
    monkeypatch.syspath_prepend(path.parent)
    module = importlib.import_module("edited_model")
    del sys.modules["edited_model"]

    def text():
        with pytest.raises(ZeroDivisionError) as caught:
            module.forward(123 * 1000)
        return diagnostics.capture(caught.value).text()

    path.write_text("def forward(width):\n    return (width + 1) // 0\n")
    assert "has changed" in text()
    assert "// 0" not in text()
    assert "width = 123000" in text()
    module.__spec__.loader.exec_module(module)
    assert "(width + 1) // 0" in text()


@pytest.mark.parametrize(
    "data",
    [
        "größe = 7\r\nx = größe / 0\r\n".encode(),
        "größe = 7\n\x0c\nx = größe / 0".encode("utf-8-sig"),
        "# coding: latin-1\ngröße = 7\nif größe:\n\tx = größe / 0\n".encode("latin-1"),
    ],
)
def test_source_reads_the_same_however_it_was_saved(python, tmp_path, data):
    (tmp_path / "saved.py").write_bytes(data)
    result = python("-X", "utf8", "-m", "toolkit.diagnostics", "saved.py")
    assert "    x = größe / 0\n        ^^^^^^^^^\n      global größe = 7\n" in result.stderr


def test_a_syntax_error_shows_its_place(report):
    text = report("compile('a = 1\\nb = 2 +* 3', 'zoo.py', 'exec')")
    assert text.endswith(
        '  File "zoo.py", line 2\n    b = 2 +* 3\n           ^\nSyntaxError: invalid syntax\n'
    )
