import pytest

from toolkit import diagnostics
from toolkit.registry import Registry


def test_the_toolkits_own_raise_shows_no_values_unless_unfolded():
    wanted = "missing"
    with pytest.raises(KeyError) as caught:
        Registry()[wanted]
    folded = diagnostics.capture(caught.value).text()
    assert "wanted = 'missing'" in folded
    assert "hint = " not in folded
    assert "hint = " in diagnostics.capture(caught.value, fold=False).text()
