"""What the toolkit's other packages may use of `registry`, beside its public names."""

from toolkit.registry._arguments import check_arguments, describe_unknown
from toolkit.registry._listing import list_entries
from toolkit.registry._registry import named_registries, temporary_registrations
from toolkit.registry._signature import UNKNOWN_DEFAULT, full_signature

__all__ = [
    "UNKNOWN_DEFAULT",
    "check_arguments",
    "describe_unknown",
    "full_signature",
    "list_entries",
    "named_registries",
    "temporary_registrations",
]
