"""Exception types. Each message is a single actionable line."""

import errno
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from raspireader_pad.verdict import Reason

# Pillow, OpenCV, ONNX Runtime, PyTorch and the dynamic loader have no common type for a failed allocation.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|insufficient memory|bad_alloc|(can't|cannot|failed to) allocate|failed to map segment",
    re.I,
)


class PadError(Exception):
    """Base class of the errors that this package raises deliberately."""


class DataError(PadError):
    """A dataset, manifest or score file cannot be used."""


class ConfigError(PadError):
    """A configuration, profile, recipe or option cannot be used."""


class ModelError(PadError):
    """A model directory is missing, corrupt or fails validation."""


class ServiceError(PadError):
    """The daemon cannot be started or reached, or its reply fails validation."""


class UnscorableError(PadError):
    """A presentation cannot be scored. The verdict is `retry` or `fault`; batch processing continues."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or an exception that led to it, is a failed allocation."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    # These messages contain file names and cell values, which could match the pattern.
    quotes_input = isinstance(error, PadError | ValueError) or getattr(error, "filename", None)
    if not quotes_input and _OUT_OF_MEMORY_PATTERN.search(str(error)):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_out_of_memory(cause)


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Convert a failed allocation in the block to a PadError."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        detail = f" ({error})" if isinstance(error, MemoryError) and str(error) else ""
        raise PadError(
            f"out of memory{detail}; close other programs, raise the memory limit or use a larger machine"
        ) from None


def describe_invisible_character(line: str) -> str:
    """Return a suffix for a syntax error that names the first invisible character in `line`, or ""."""
    for column, character in enumerate(line, 1):
        if character != " " and unicodedata.category(character) in ("Zs", "Cf"):
            return (
                f"; column {column} is a {unicodedata.name(character).lower()} (U+{ord(character):04X}): "
                "delete it or type an ordinary space"
            )
    return ""
