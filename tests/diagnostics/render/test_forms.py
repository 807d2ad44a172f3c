import html.parser
import io
import json
import logging
import os
import re
import sys
import threading
import traceback
from pathlib import Path

import pytest

from toolkit import ToolkitError, diagnostics
from toolkit.diagnostics import Report
from toolkit.diagnostics._api import page

SAMPLES = Path(__file__).parent / "samples"
MARKUP = "</pre><script>alert(1)</script>&amp;"


@pytest.fixture
def error(failure):
    return failure(
        f"""
        def inner(text):
            with context(fact=text):
                raise ExceptionGroup(text, [OSError("\\x1b[2J\\udcff")])  # {MARKUP}
        def outer(width):
            return inner({MARKUP!r}) + width
        outer(123 * 1000)
        """,
        context=diagnostics.context,
    )


def test_json_renders_the_same_text_and_page(error):
    report = diagnostics.capture(error)
    copy = Report.from_json(report.to_json())
    assert copy == report
    assert (copy.text(), copy.text(True), copy.html()) == (
        report.text(),
        report.text(True),
        report.html(),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_of_format_1_opens(encoding):
    stored = (SAMPLES / "report-v1.json").read_text(encoding="utf-8")
    report = Report.from_json(stored.replace("\n", "\r\n").encode(encoding))
    assert json.loads(report.to_json())["exceptions"] == json.loads(stored)["exceptions"]
    for part in ("in worker process", "library frames", "offset = 700", "epoch = 3", "1 of 1"):
        assert part in report.text()
        assert part.partition(" = ")[0] in report.html()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a crash report"),
        ("[1]", "not a crash report"),
        ('{"version": 1, "exceptions": []}', "not a crash report"),
        ('{"version": 2}', "version 2.*Upgrade"),
        ('{"version": 1}', "damaged"),
        ('{"version": 1, "exceptions": [{"link": 3}]}', r"expected str at exceptions\[0\].link"),
        (
            '{"version": 1, "exceptions": [{"link": "", "omitted_before": 0, "stack": [{}]}]}',
            "one of frame",
        ),
    ],
)
def test_other_json_is_refused_with_the_cause(text, message):
    with pytest.raises(ToolkitError, match=message):
        Report.from_json(text)


def test_colour_only_adds_colour(error):
    report = diagnostics.capture(error)
    assert re.search(r"\x1b\[[\d;]+mraise\x1b", report.text(color=True))
    assert re.sub(r"\x1b\[[\d;]*m", "", report.text(color=True)) == report.text()
    assert r"OSError: \x1b[2J\udcff" in report.text()


def test_the_page_stands_alone_and_a_users_text_stays_text(error):
    tags, attributes, texts = set(), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed(diagnostics.capture(error).html())
    assert {"details", "mark"} <= tags
    assert not {"script", "link", "img"} & tags
    assert not {"src", "href"} & attributes
    assert f"# {MARKUP}" in "".join(texts)


def test_format_tb_gives_one_string_per_frame(error):
    def functions(**options):
        frames = diagnostics.format_tb(error.__traceback__, **options)
        return [re.search(r", in (.+)", frame)[1] for frame in frames]

    assert functions() == ["<module>", "outer", "inner"]
    assert functions(limit=2) == ["<module>", "outer"]
    assert functions(limit=-1) == ["inner"]
    assert "width = 123000" in diagnostics.format_tb(error.__traceback__)[1]
    assert "123000" not in diagnostics.format_tb(error.__traceback__, with_vars=False)[1]
    assert "\x1b[" in diagnostics.format_tb(error.__traceback__, with_color=True)[1]


def test_format_tb_of_none_is_the_current_stack():
    depth = 123 * 1000
    frames = diagnostics.format_tb(None) if depth else []
    assert len(frames) == len(traceback.extract_stack())
    assert "depth = 123000" in frames[-1]
    assert "is_the_current_stack" in diagnostics.format_tb(None, limit=1)[0]


def test_the_printing_functions_take_the_arguments_of_traceback(error, capsys):
    text = diagnostics.capture(error).text()
    assert "".join(diagnostics.format_exception(error)) == text
    assert "".join(diagnostics.format_exception(type(error), error, error.__traceback__)) == text
    assert diagnostics.format_exception(None, None, None) == ["NoneType: None\n"]
    diagnostics.print_exception(error)
    assert capsys.readouterr().err == text
    file = io.StringIO()
    diagnostics.print_tb(error.__traceback__, 2, file)
    assert file.getvalue() == "".join(diagnostics.format_tb(error.__traceback__, 2))
    error.__cause__ = KeyError("earlier")
    assert "".join(diagnostics.format_exception(error, chain=False)) == text


def test_dump_threads_shows_every_thread_with_its_variables_and_facts():
    started, done = threading.Event(), threading.Event()

    def wait(seconds):
        with diagnostics.context(shard=7):
            return started.set(), done.wait(seconds)

    thread = threading.Thread(target=wait, args=(123 * 1000,), name="prefetch")
    thread.start()
    started.wait()
    file = io.StringIO()
    diagnostics.dump_threads(file)
    done.set()
    thread.join()
    assert re.search(
        r"(?s)Thread prefetch.*seconds = 123000.*shard = 7.*Thread MainThread", file.getvalue()
    )


def test_a_log_formatter_reports_without_changing_other_handlers(error):
    info = type(error), error, error.__traceback__
    record = logging.LogRecord("train", logging.ERROR, "", 0, "failed", (), info)
    ours, plain = diagnostics.LogFormatter("%(name)s: %(message)s"), logging.Formatter()
    for _ in range(2):
        assert ours.format(record) + "\n" == f"train: failed\n{diagnostics.capture(error).text()}"
        assert "123000" not in plain.format(record)


def test_pythons_own_traceback_stands_in_if_capture_fails(error, monkeypatch):
    monkeypatch.setattr(sys.modules["toolkit.diagnostics._stacks"], "source_of", None)
    text = diagnostics.capture(error).text()
    assert "Python's own report" in text
    assert ", in outer" in text


def test_the_traceback_that_stands_in_hides_a_credential(monkeypatch):
    monkeypatch.setattr(sys.modules["toolkit.diagnostics._stacks"], "source_of", None)
    monkeypatch.setenv("SERVICE_TOKEN", "made-up-9f8e7d6c")
    with pytest.raises(PermissionError) as caught:
        raise PermissionError(f"{os.environ['SERVICE_TOKEN']} was refused")
    text = diagnostics.capture(caught.value).text()
    assert "Python's own report" in text
    assert "was refused" in text
    assert "9f8e7d6c" not in text


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("[\n\ndef build():\n    pass\n", "    [\n    ^\n"),
        ("size =\n", "    size =\n          ^\n"),
        ("if 1:\n\tx = 'é' $ 2\n", "    x = 'é' $ 2\n            ^\n"),
    ],
)
def test_a_syntax_error_has_its_caret(source, shown):
    with pytest.raises(SyntaxError) as caught:
        compile(source, "model.py", "exec")
    report = diagnostics.capture(caught.value)
    assert f"{shown}SyntaxError" in report.text()
    assert "<mark>" in report.html().rpartition("model.py")[2]


def test_format_tb_takes_what_traceback_has_extracted():
    def extract(size, password):
        frames = traceback.walk_stack(sys._getframe())
        return traceback.StackSummary.extract(frames, limit=1, capture_locals=True)

    [text] = diagnostics.format_tb(extract(42, "hunter" + "2"))
    assert "in extract\n    return traceback.StackSummary" in text
    assert "size = 42" in text
    assert "hunter2" not in text
    entries = [("a.py", 1, "first", "x = 1"), ("b.py", 2, "second", None)]
    assert diagnostics.format_tb(entries) == traceback.format_list(entries)
    assert diagnostics.format_tb(entries, -1) == traceback.format_list(entries[1:])
    assert diagnostics.format_tb(traceback.StackSummary()) == []


def test_a_page_has_no_control_characters():
    assert "<p>a\\x1b[31m\\x00</p>" in page("title", "<p>a\x1b[31m\x00</p>")
