"""How much a config file may hold. The manual states the same figures."""

from toolkit._errors import ToolkitValueError

MAX_TYPED_BYTES = 8 * 2**20  # YAML, JSON and TOML.
MAX_SAVED_BYTES = 256 * 2**20  # Text and protobuf.
MAX_DEPTH = 128
MAX_VALUES = 1_000_000  # With YAML's aliases, references and inherited files written out.
MAX_FILES = 1000


def too_deep(where: str) -> ToolkitValueError:
    return ToolkitValueError(f"{where}: nested deeper than the limit of {MAX_DEPTH} levels.")


def too_many_values(where: str) -> ToolkitValueError:
    return ToolkitValueError(
        f"{where}: expands to more than the limit of {MAX_VALUES:,} values. "
        "Keep data in files of its own, and their names in the config."
    )
