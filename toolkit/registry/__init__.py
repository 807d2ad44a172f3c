"""Names for builders, so that configs and the command line can ask for them."""

from toolkit.registry._builtin import DATASETS, MODELS, TRACKERS, VOCABULARIES
from toolkit.registry._registry import Registry

__all__ = ["DATASETS", "MODELS", "TRACKERS", "VOCABULARIES", "Registry"]
