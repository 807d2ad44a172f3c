import sys

import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = np.array([0.0, 1.0, 2.0])


def share(x):
    ratio = x / x
    return np.where(x > 0, ratio, 0)


def test_the_statement_that_made_the_nan_is_named_and_a_harmless_one_is_not(found):
    def step(offset):
        hidden = share(X)
        scores = np.log(hidden + offset)
        share(X)
        return float(scores.mean())

    assert found(lambda: step(1))[0] is None
    origin, line = found(lambda: step(-2))
    assert (origin.operation, origin.kind) == ("log", "made")
    assert "np.log" in line
    assert origin.inputs == ["hidden = ndarray(3,) float64, values [0, 1, 1]"]


def test_a_nan_is_followed_through_the_weights(found):
    def train():
        weights = {"w": np.ones(3)}
        for x in (X, X + 1, X + 1):
            loss = (weights["w"] * share(X)).sum()
            gradient = x / x
            weights["w"] -= gradient
        return loss

    assert "gradient = x / x" in found(train)[1]


def test_an_overflow_that_becomes_nan_is_named(found):
    def step():
        scores = np.exp(X * 1000)
        return (scores / scores.sum()).sum()

    origin, _ = found(step)
    assert (origin.operation, origin.value) == ("exp", "infinity")
    assert "became NaN in `divide`" in origin.describe()


def test_a_nan_from_outside_is_told_apart(finder):
    weights = {"w": X * np.nan}
    finder.start()
    loss = (weights["w"] * X).sum()
    assert (finder.origin.kind, finder.origin.holder) == ("weights", "weights['w']")
    weights, batch = X, X * np.nan
    loss = (weights * batch).sum()
    assert (finder.origin.kind, np.isnan(loss)) == ("data", True)


def test_the_program_gets_its_warnings_and_its_settings_back(found):
    before = np.geterr(), np.geterrcall(), sys.gettrace()
    with pytest.warns(RuntimeWarning, match="^invalid value encountered in divide$") as warned:
        found(lambda: share(X))
    assert warned[0].filename == __file__
    assert (np.geterr(), np.geterrcall(), sys.gettrace()) == before


def test_what_cannot_be_watched_is_said(finder):
    with np.errstate(invalid="call", call=print):
        finder.start()
        finder.stop()
    assert "numpy" in finder.problems[0]
