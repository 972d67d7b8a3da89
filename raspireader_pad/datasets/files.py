"""File access for stored presentations, with every failure reported as an UnscorableError."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raspireader_pad.errors import UnscorableError, is_out_of_memory
from raspireader_pad.filesystem import (
    FileTooLargeError,
    NotRegularFileError,
    read_bounded,
    require_regular_file,
)
from raspireader_pad.verdict import Reason


def read_file(path: Path, max_bytes: int) -> bytes:
    """Read a non-empty regular file of at most `max_bytes`."""
    with translate_os_errors(path):
        content = read_bounded(path, max_bytes, regular_only=True)
    if not content:
        raise create_unreadable_error(path, "is empty")
    return content


def validate_file(path: Path, max_bytes: int) -> None:
    """Apply the checks of `read_file` without reading the file."""
    with translate_os_errors(path):
        size = require_regular_file(path, max_bytes)
    if size == 0:
        raise create_unreadable_error(path, "is empty")


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    """Convert an OSError raised in the block to an UnscorableError that names `path`."""
    try:
        yield
    except FileTooLargeError as error:
        size = "" if error.size is None else f"{error.size:,} bytes; "
        raise create_oversized_error(path, f"{size}the limit is {error.max_bytes >> 20} MiB") from None
    except NotRegularFileError:
        raise create_unreadable_error(path, "is not a regular file") from None
    except OSError as error:
        if is_out_of_memory(error):
            raise MemoryError(f"cannot read {path}") from None
        raise create_unreadable_error(path, f"cannot be read: {error.strerror}") from None


def find_case_variant(directory: Path, filename: str) -> Path | None:
    """Find `filename` in lower, title or upper case.

    Listing `directory` instead would make loading all of its files take quadratic time.
    """
    stem, suffix = filename.split(".")
    for variant in (stem, stem.title(), stem.upper()):
        for candidate in (f"{directory}/{variant}.{suffix}", f"{directory}/{variant}.{suffix.upper()}"):
            if os.path.lexists(candidate):
                return Path(candidate)
    return None


def create_unreadable_error(path: Path, cause: str) -> UnscorableError:
    return UnscorableError(Reason.UNREADABLE_INPUT, f"{path} {cause}")


def create_oversized_error(path: Path, detail: str) -> UnscorableError:
    return UnscorableError(Reason.OVERSIZED_INPUT, f"{path} is too large: {detail}")
