"""Where pickles look for `Origin`."""

from toolkit.params._values._origins import Origin

__all__ = ["Origin"]
