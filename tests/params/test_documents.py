import inspect
import warnings

import pytest
from omegaconf import OmegaConf

from toolkit import ToolkitError, params


def settings(
    amp: bool = True, language: str = "en", mode: bool | str = True, lr: float = 1, **more
):
    return dict(amp=amp, language=language, mode=mode, lr=lr, **more)


@pytest.fixture
def typed(write):
    write("typed_settings.py", inspect.getsource(settings))
    return lambda text: params.load(write("a.yaml", f"class: typed_settings.settings\n{text}"))


@pytest.mark.parametrize("word", ["no", "Off", "YES", "on"])
@pytest.mark.parametrize("text", ["a: 1\nflag: %s", "deep:\n  flag: [%s]", "a: 1\nflag: {a b: %s}"])
def test_an_untyped_bare_word_warns_with_its_line_and_stays_text(write, text, word):
    with pytest.warns(UserWarning, match=rf"a\.yaml:2: (deep.)?flag.*'{word}'.*Write (true|false)"):
        tree = params.load(write("a.yaml", text % word))
    assert repr(word) in str(tree.ToDict())


@pytest.mark.parametrize("text", ["extra: no", "extra: {amp: no}", "mode: no"])
def test_so_it_does_where_the_target_has_no_one_type_for_it(typed, text):
    with pytest.warns(UserWarning, match=r"a\.yaml:2: .*'no'"):
        typed(text).Instantiate()


def test_so_it_does_when_it_is_read_before_the_target_is_imported(typed):
    with pytest.warns(UserWarning, match="amp"):
        assert typed("amp: no").amp == "no"


def test_a_word_with_a_type_or_quotes_is_quiet(typed):
    with warnings.catch_warnings(action="error"):
        built = typed("amp: no\nlanguage: no\na: 'no'\nb: !!str no\nc: {on: 1}").Instantiate()
    assert [built[key] for key in ("amp", "language", "a", "b")] == [False, "no", "no", "no"]
    assert {type(value) for value in (built["language"], *built["c"])} == {str}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${oc.env:SET}", "7"),
        ("a/${oc.env:SET}/${b}", "a/7/2"),
        ("${oc.env:SET,8}", "7"),
        ("${oc.env:UNSET, 8}", "8"),
        ("${oc.env:UNSET,'a, b'}", "a, b"),
        ("${oc.env:UNSET,null}", None),
        ("${oc.env:UNSET,${oc.env:SET}}", "7"),
        ("${oc.env:UNSET,${b}}/x", "2/x"),
        ("\\${oc.env:SET}", "${oc.env:SET}"),
    ],
)
def test_a_variable_of_the_environment_is_read_as_omegaconf_does(
    write, monkeypatch, text, expected
):
    monkeypatch.setenv("SET", "7")
    file = write("a.yaml", f"b: 2\na: {text}")
    assert params.load(file).a == OmegaConf.load(file).a == expected


def test_a_variable_takes_its_arguments_type(typed, monkeypatch):
    monkeypatch.setenv("RATE", "1e-3")
    built = typed("lr: ${oc.env:RATE}\nlanguage: ${oc.env:RATE}").Instantiate()
    assert (built["lr"], built["language"]) == (0.001, "1e-3")


def test_a_missing_variable_is_an_error_once_it_is_needed(typed):
    tree = typed("language: ${oc.env:UNSET}/x")
    with pytest.raises(ToolkitError, match=r"language \(.*a\.yaml:2\).*UNSET is not set"):
        tree.Instantiate()
    assert tree.Override("language=de").Instantiate()["language"] == "de"


@pytest.mark.parametrize("name", ["a.yaml", "a.json", "a.toml"])
@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", b"# Nothing yet.\n"])
def test_an_empty_file_is_an_empty_config(tmp_path, write, name, content):
    (tmp_path / name).write_bytes(content)
    assert params.load(tmp_path / name) == params.Params()
    assert params.load(write("b.yaml", f"from: {name}\nx: 1")).ToDict() == {"x": 1}


@pytest.mark.parametrize(
    "text",
    ["a: [" + "1," * 1_000_001 + "]", "a:\n" + "- 1\n" * 1_000_001, "a:\n" + "- [1,2]\n" * 340_000],
    ids=["flow", "block", "rows"],
)
def test_too_many_values_are_refused_before_the_yaml_is_parsed(tmp_path, text):
    # The parser would stop at the first line, with another error.
    (tmp_path / "a.yaml").write_text("@bad\n" + text)
    with pytest.raises(ToolkitError, match="limit of 1,000,000 values"):
        params.load(tmp_path / "a.yaml")


@pytest.mark.parametrize("form", ["a: '[%s]'", "a: |\n  [%s]", "# [%s]", "a: see [%s]"])
def test_commas_in_text_are_not_counted_as_values(tmp_path, form):
    (tmp_path / "a.yaml").write_text("@bad\n" + form % ("1," * 1_100_000))
    with pytest.raises(ToolkitError, match="bad YAML"):
        params.load(tmp_path / "a.yaml")
