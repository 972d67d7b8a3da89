"""Atomic writes, size-limited reads and inter-process file locks."""

import errno
import fcntl
import math
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from raspireader_pad.errors import PadError

_LOCK_POLL_INTERVAL_S = 0.05


class FileTooLargeError(OSError):
    """A file exceeds `max_bytes`. `size` is None if it is unknown, as for a pipe."""

    def __init__(self, path: Path, max_bytes: int, size: int | None = None) -> None:
        size_text = "" if size is None else f" (size {size:,})"
        super().__init__(errno.EFBIG, f"larger than the limit of {max_bytes:,} bytes{size_text}", str(path))
        self.max_bytes = max_bytes
        self.size = size


class NotRegularFileError(OSError):
    """A path is a directory, FIFO, socket or device."""

    def __init__(self, path: Path) -> None:
        super().__init__(errno.EINVAL, "not a regular file", str(path))


class FileLock:
    """An exclusive lock between processes, which the kernel releases when its holder exits.

    Construction opens `path` without following a symbolic link, and a `with` block closes it; neither
    acquires the lock. A lock file is created if missing and never deleted, because two processes could then
    lock different files with the same name. With `is_directory`, an existing directory is locked.
    """

    def __init__(self, path: Path, *, is_directory: bool = False) -> None:
        flags = os.O_RDONLY | os.O_NOFOLLOW | (os.O_DIRECTORY if is_directory else os.O_CREAT)
        self._descriptor = os.open(path, flags, 0o600)
        # A lock file that root creates in the service's directory must stay accessible to the service.
        if not is_directory and os.geteuid() == 0 and os.fstat(self._descriptor).st_nlink == 1:
            os.fchown(self._descriptor, path.parent.stat().st_uid, -1)

    def acquire(self, timeout_s: float = 0.0) -> bool:
        """Return whether the lock was acquired within `timeout_s`, which may be `math.inf`."""
        deadline = time.monotonic() + timeout_s
        operation = fcntl.LOCK_EX if timeout_s == math.inf else fcntl.LOCK_EX | fcntl.LOCK_NB
        while True:
            try:
                fcntl.flock(self._descriptor, operation)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_LOCK_POLL_INTERVAL_S)
            else:
                return True

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def expand_user(path: str) -> str:
    """Expand a leading `~` and leave the rest of `path` unchanged."""
    return os.path.expanduser(path)  # noqa: PTH111, because pathlib normalises `./demo` to the keyword `demo`


def require_regular_file(path: Path, max_bytes: int) -> int:
    """Return the file's size without opening it. Raise `OSError` if it is special or over `max_bytes`."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise NotRegularFileError(path)
    if status.st_size > max_bytes:
        raise FileTooLargeError(path, max_bytes, status.st_size)
    return status.st_size


def read_bounded(path: Path, max_bytes: int, *, regular_only: bool = False) -> bytes:
    """Read a whole file, or raise `OSError` if it is unreadable or larger than `max_bytes`.

    `regular_only` rejects special files, because opening a FIFO can block indefinitely.
    """
    expected_size = require_regular_file(path, max_bytes) if regular_only or path.is_file() else 0
    with path.open("rb") as file:
        # `read` allocates the requested size, so ask for the full limit only if the size was inaccurate.
        content = file.read(expected_size + 1)
        if len(content) > expected_size:
            content += file.read(max_bytes - expected_size)
    if len(content) > max_bytes:
        raise FileTooLargeError(path, max_bytes)
    return content


def require_empty_directory(directory: Path) -> None:
    """Raise `PadError` unless `directory` is empty or does not exist."""
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise PadError(
            f"{directory} already exists and is not an empty directory; choose another path or remove it"
        )


@contextmanager
def stage_directory(directory: Path, *, mode: int = 0o777) -> Iterator[Path]:
    """Yield an empty temporary directory that is renamed to `directory` if the block succeeds.

    Use `mode=0o700` for fingerprint images.
    """
    require_empty_directory(directory)
    directory = directory.resolve()
    staging_directory = _prepare_staging_path(directory)
    staging_directory.mkdir(mode)
    try:
        yield staging_directory
        for parent, _, file_names in staging_directory.walk():
            for file_name in file_names:
                sync_path(parent / file_name)
            sync_path(parent)
        staging_directory.replace(directory)
        sync_path(directory.parent)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_atomically(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    """Replace `path` durably, by renaming a temporary file. Use `mode=0o600` for fingerprint images."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which cannot be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    staging_path = _prepare_staging_path(path)
    try:
        staging_path.touch(mode, exist_ok=False)
        staging_path.write_bytes(content)
        sync_path(staging_path)
        staging_path.replace(path)
        sync_path(path.parent)
    finally:
        staging_path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the storage device."""
    with suppress(PermissionError):  # a write-only directory cannot be opened
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
                raise
        finally:
            os.close(descriptor)


def _prepare_staging_path(path: Path) -> Path:
    """Create the parent directory of `path`, and return a random name in it."""
    missing_directories = [parent for parent in path.parents if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    for directory in missing_directories:
        sync_path(directory.parent)
    return path.with_name(f".partial-{secrets.token_hex(6)}")
