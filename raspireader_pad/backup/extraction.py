"""Read a backup's archive, which is untrusted until its names and checksums are verified."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from raspireader_pad.backup.contents import (
    CONFIGURED_MODEL_NAME,
    ENTRY_NAME_PATTERN,
    FORMAT_VERSION,
    MANIFEST_NAME,
    BackupManifest,
    compute_file_sha256,
)
from raspireader_pad.errors import PadError
from raspireader_pad.filesystem import require_regular_file

_MAX_MANIFEST_BYTES = 1 << 20
_MAX_ARCHIVE_BYTES = 1 << 40
# zipfile raises RuntimeError for encryption and unknown compression, and ValueError for some invalid headers.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, msgspec.DecodeError)


class _FormatHeader(msgspec.Struct):
    format: int


def read_manifest(archive_path: Path) -> BackupManifest:
    with _open_archive(archive_path) as archive:
        if MANIFEST_NAME not in archive.namelist():
            raise ValueError(f"it has no {MANIFEST_NAME}")
        with archive.open(MANIFEST_NAME) as file:
            content = file.read(_MAX_MANIFEST_BYTES)
        if (version := msgspec.json.decode(content, type=_FormatHeader).format) != FORMAT_VERSION:
            raise PadError(
                f"{archive_path} is in backup format {version},"
                f" and this release reads format {FORMAT_VERSION}"
            )
        manifest = msgspec.json.decode(content, type=BackupManifest)
        _validate_names(manifest, set(archive.namelist()) - {MANIFEST_NAME})
    return manifest


def extract_entries(archive_path: Path, manifest: BackupManifest, root: Path) -> None:
    """Unpack every entry under the empty directory `root`, and verify its checksum."""
    with _open_archive(archive_path) as archive:
        required_bytes = sum(entry.file_size for entry in archive.infolist())
        if required_bytes > (free_bytes := shutil.disk_usage(root).free):
            raise PadError(f"{archive_path} needs {required_bytes:,} bytes, and {free_bytes:,} are free")
        for name in "state", "config":
            (root / name).mkdir()
        for name, expected_sha256 in manifest.checksums.items():
            if compute_file_sha256(Path(archive.extract(name, root))) != expected_sha256:
                raise ValueError(f"{name} does not match its checksum")


def _validate_names(manifest: BackupManifest, entry_names: set[str]) -> None:
    if mismatched_names := entry_names ^ manifest.checksums.keys():
        raise ValueError(f"{min(mismatched_names)!r} is in only one of the archive and its {MANIFEST_NAME}")
    if invalid_names := [name for name in entry_names if not ENTRY_NAME_PATTERN.fullmatch(name)]:
        raise ValueError(f"unexpected entry {min(invalid_names)!r}")
    model_names = {name.split("/")[2] for name in entry_names if name.startswith("state/models/")}
    if manifest.install_times.keys() != model_names or manifest.current_model not in {*model_names, None}:
        raise ValueError(f"its models differ from those in its {MANIFEST_NAME}")
    if missing_names := set(manifest.names_by_path.values()) - entry_names - {CONFIGURED_MODEL_NAME}:
        raise ValueError(f"{min(missing_names)!r} is missing")


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    require_regular_file(path, _MAX_ARCHIVE_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _ARCHIVE_ERRORS as error:
        raise PadError(f"{path} is not a valid backup: {error}; nothing was restored") from error
