"""The user's exception passes as itself, whatever its class forbids."""

import dataclasses

import pytest

from toolkit._errors import add_note, contextmanager


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int = 404


@contextmanager
def noting(log):
    try:
        yield "entered"
    except KeyError:
        log.append("swallowed")
    except Exception as error:
        add_note(error, "While testing")
        raise
    finally:
        log.append("left")


@pytest.mark.parametrize("kind", [FrozenError, ValueError, StopIteration])
def test_an_error_leaves_a_block_as_itself_with_the_note(kind):
    log, error = [], kind()
    with pytest.raises(kind) as caught, noting(log):
        raise error
    assert caught.value is error
    assert (error.__notes__, log) == (["While testing"], ["left"])
    assert error.__traceback__.tb_next is None


def test_a_block_gives_its_value_and_may_swallow_an_error():
    log = []
    with noting(log) as value:
        log.append(value)
    with noting(log):
        raise KeyError
    assert log == ["entered", "left", "swallowed", "left"]


@pytest.mark.parametrize("notes", [["first"], ("first",), "first"])
def test_a_note_joins_those_that_are_there(notes):
    error = ValueError()
    error.__notes__ = notes
    add_note(error, "second")
    assert error.__notes__ == ["first", "second"]
