"""What the toolkit's other packages may use of `registry`, beside its public names."""

from toolkit.registry._arguments import check_arguments, describe_unknown, is_idle_option
from toolkit.registry._listing import list_entries
from toolkit.registry._registry import (
    named_registries,
    registered_name,
    registered_path,
    registry_with,
    temporary_registrations,
)
from toolkit.registry._signature import (
    UNKNOWN_DEFAULT,
    annotated_names,
    full_signature,
    signature_of,
)

__all__ = [
    "UNKNOWN_DEFAULT",
    "annotated_names",
    "check_arguments",
    "describe_unknown",
    "full_signature",
    "is_idle_option",
    "list_entries",
    "named_registries",
    "registered_name",
    "registered_path",
    "registry_with",
    "signature_of",
    "temporary_registrations",
]
