"""What the toolkit's other packages may use of `registry`, beside its public names."""

from toolkit.registry._listing import Description, list_entries
from toolkit.registry._registry import (
    named_registries,
    registered_name,
    registered_path,
    registry_with,
    temporary_registrations,
)
from toolkit.registry._signature import (
    UNKNOWN_DEFAULT,
    check_arguments,
    check_option,
    describe_typo,
    describe_unknown,
    full_signature,
    is_idle_option,
    refusal_of,
    signature_of,
)
