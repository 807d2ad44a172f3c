"""Values, keys and origins, which know nothing of trees."""

from toolkit.params._values._deferred import UNSET

__all__ = ["UNSET"]  # Pickled trees look for it here.
