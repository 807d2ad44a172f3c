import gc
import pickle
import textwrap
import threading

import pytest

from toolkit import diagnostics
from toolkit.diagnostics._api import loop_context, loops_of

NAMES = {"context": diagnostics.context}


def test_facts_are_shown_innermost_last_just_before_the_exception(report):
    text = report(
        """
        with context(phase="train", epoch=3):
            with context(done=True):
                pass
            with context(step=17):
                1 / 0
        """,
        NAMES,
    )
    assert "Context:\n  phase = 'train', epoch = 3\n  step = 17\nZeroDivisionError" in text


def test_facts_follow_an_exception_into_the_one_that_it_causes(report):
    text = report(
        """
        try:
            with context(shard=4):
                1 / 0
        except Exception as error:
            raise OSError from error
        """,
        NAMES,
    )
    assert text.endswith("Context:\n  shard = 4\nOSError\n")


def test_a_report_made_inside_the_block_has_its_facts_but_not_another_threads():
    texts = []

    def capture():
        texts.append(diagnostics.capture(ValueError()).text())

    with diagnostics.context(step=1):
        capture()
        thread = threading.Thread(target=capture)
        thread.start()
        thread.join()
    capture()
    assert ["step = 1" in text for text in texts] == [True, False, False]


def test_facts_do_not_stop_an_exception_from_being_pickled(failure):
    error = failure("with context(lock=lock): raise OSError(3)", lock=threading.Lock(), **NAMES)
    assert pickle.loads(pickle.dumps(error)).args == (3,)


def batches(name="train"):
    """The way that a loader adds its facts."""
    facts = {"loader": name}
    with loop_context(lambda: facts):
        for index in range(5):
            facts["batch"] = index
            yield index


PRELUDE = """
import contextlib, itertools
def step(batch): return 1 / (batch - 2)
def wrapped(items):
    try:
        for item in items:
            yield item
    finally:
        pass
def delegated(items): yield from items
def stepped(items):
    for item in items:
        yield step(item)
"""


@pytest.fixture
def loop_failure(failure):
    def loop_failure(body):
        indented = textwrap.indent(body, "    ")
        return failure(f"{PRELUDE}def train():\n{indented}\ntrain()", batches=batches)

    yield loop_failure
    gc.collect()  # A suspended loop lives as long as the exception that holds its frame.


@pytest.mark.parametrize(
    "body",
    [
        "for b in batches(): step(b)",
        "for b in batches():\n    if b == 2: raise OSError",
        "for i, b in enumerate(wrapped(delegated(batches()))): step(b)",
        "for b in stepped(batches()): pass",
        "held = wrapped(batches())\nfor b in held: step(b)",
        "held = batches()\nwhile True: step(next(held))",
        "held = batches()\nfor b in itertools.islice(held, 1): pass\nfor b in held: step(b)",
        "def primed(items): return itertools.chain([next(items)], items)\n"
        "for b in primed(batches()): step(b)",
        "list(map(step, batches()))",
        "[step(b) for b in batches()]",
        "sum(step(b) for b in batches())",
        "for b in batches():\n    with contextlib.nullcontext(): step(b)",
        "for b in batches():\n    try: step(b)\n    finally: b = None",
        "for b in batches():\n    try: step(b)\n    except KeyError: pass",
        "for b in batches():\n    try: step(b)\n    except Exception: raise",
        "for b in batches():\n    try: step(b)\n    except Exception as e: raise OSError from e",
        "try:\n    for b in batches(): step(b)\nexcept Exception as e: raise OSError from e",
        "with contextlib.nullcontext():\n    for b in batches(): step(b)",
        "with contextlib.closing(batches()) as held:\n    for b in held: step(b)",
        "for b in batches():\n    for e in batches('dev'): break\n    step(b)",
        "kept = []\nfor name in ('dev', 'train'):\n    try:\n"
        "        for b in wrapped(batches(name)): step(b)\n"
        "    except Exception as e: kept += [e, wrapped([])]\nraise kept[-2]",
    ],
)
def test_a_crash_in_a_loop_shows_its_batch(loop_failure, body):
    error = loop_failure(body)
    assert "Context:\n  loader = 'train', batch = 2\n" in diagnostics.capture(error).text()
    assert loops_of(error) == [{"loader": "train", "batch": 2}]


@pytest.mark.parametrize(
    "body",
    [
        "for b in batches(): pass\nstep(2)",
        "for b in batches(): break\nstep(2)",
        "for b in wrapped(batches()): break\nstep(2)",
        "held = batches()\nfor b in held: break\nstep(2)",
        "held = batches()\nfor b in held: break\nfor b in range(3): step(b)",
        "for _ in range(50):\n    held = batches()\n    for b in held: break\nstep(2)",
        "next(batches())\nstep(2)",
        "step(next(batches()) + 2)",
        "def first():\n    for b in batches(): return b\nstep(first() + 2)",
        "try:\n    for b in batches(): step(b)\nexcept Exception: pass\nstep(2)",
        "for f in (batches, lambda: [2]):\n    for b in f():\n        step(b)\n        break",
        "def look(b):\n    step(b)\n    held = batches()\n    next(held)\nfor b in (1, 2): look(b)",
    ],
)
def test_a_crash_after_the_loop_does_not(loop_failure, body):
    assert "Context" not in diagnostics.capture(loop_failure(body)).text()


def test_nested_loops_are_both_shown_innermost_last(loop_failure):
    error = loop_failure("for b in batches():\n    for e in batches('dev'): step(e * b)")
    expected = "  loader = 'train', batch = 1\n  loader = 'dev', batch = 2\nZero"
    assert expected in diagnostics.capture(error).text()


def test_the_tags_of_a_batch_are_shown_in_full(report):
    tags = [f"corpus/speaker-{index}/utterance" for index in range(200)]
    assert repr(tags) in report("with context(tags=tags): 1 / 0", {"tags": tags, **NAMES})


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_python_whose_loops_cannot_be_read_is_named(python, is_changed):
    result = python(
        "-c",
        "import opcode\n"
        "from toolkit.diagnostics._api import loop_context\n"
        f"if {is_changed}: opcode.opname[opcode.opmap['RERAISE']] = 'RENAMED'\n"
        "for _ in range(2):\n"
        "    with loop_context(dict): pass",
    )
    assert result.stderr.count("cannot always be told from a `break`") == is_changed
