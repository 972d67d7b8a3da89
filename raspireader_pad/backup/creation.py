"""Write a backup. It copies only known files, so no capture or collection can be included."""

import logging
import os
import shutil
import sqlite3
import zipfile
from contextlib import closing
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from raspireader_pad.backup.contents import (
    CONFIG_NAME,
    CONFIGURED_MODEL_NAME,
    ENTRY_NAME_PATTERN,
    MANIFEST_NAME,
    PLAIN_STATE_FILE_NAMES,
    BackupManifest,
    compute_file_sha256,
    validate_contents,
)
from raspireader_pad.config import Config, find_config_file, load_config
from raspireader_pad.errors import PadError
from raspireader_pad.filesystem import sync_path
from raspireader_pad.scoring.model import Model, list_model_files
from raspireader_pad.scoring.store import ModelStore, read_verified_sha256
from raspireader_pad.service.audit import DATABASE_FILE_NAME
from raspireader_pad.service.authentication import is_literal_key

log = logging.getLogger(__name__)


def create_backup(
    archive_path: Path, config_path: Path | None, state_dir: str | None, *, overwrite: bool = False
) -> BackupManifest:
    """Write the archive atomically, with mode 0600. Its contents pass the validation of `restore`."""
    config = load_config(config_path, state_dir=state_dir)
    state_directory = Path(config.state_dir).absolute()
    if not state_directory.is_dir():
        raise PadError(f"there is no state directory at {state_directory}")
    if not archive_path.parent.is_dir():
        raise PadError(f"there is no directory at {archive_path.parent}")
    if archive_path.exists() and not archive_path.is_file():
        raise PadError(f"{archive_path} is not a regular file; name the archive, such as reader.zip")
    if os.path.lexists(archive_path) and not overwrite:
        raise PadError(f"{archive_path} already exists; choose another path, or pass --overwrite")
    manifest = BackupManifest(
        created_at=datetime.now(UTC), reader_id=config.reader_id, state_dir=str(state_directory)
    )
    # Beside the archive, because filling the state directory's disk would withhold verdicts.
    with TemporaryDirectory(prefix=".partial-", dir=archive_path.parent) as temporary_directory:
        root = Path(temporary_directory, "contents")
        for name in "state", "config":
            (root / name).mkdir(parents=True)
        if config_file := find_config_file(config_path):
            shutil.copyfile(config_file, root / CONFIG_NAME)
        for name in PLAIN_STATE_FILE_NAMES:
            if (state_directory / name).exists():
                shutil.copyfile(state_directory / name, root / "state" / name)
        _copy_keys(config, root, manifest)
        _copy_models(config, root, manifest)
        _copy_audit_trail(state_directory / DATABASE_FILE_NAME, root / "state" / DATABASE_FILE_NAME)
        validate_contents(root, manifest)
        staged_archive = Path(temporary_directory, "archive")
        _write_archive(staged_archive, root, manifest)
        staged_archive.replace(archive_path)
    sync_path(archive_path.parent)
    return manifest


def _copy_keys(config: Config, root: Path, manifest: BackupManifest) -> None:
    """Copy the configured key files, and the other half of each pair that belongs to this reader."""
    client_keys = [entry.key for entry in config.list_client_keys() if not is_literal_key(entry.key)]
    for values, suffix, paired_suffix in (
        (filter(None, [config.server_key]), ".key_secret", ".key"),
        (config.model_keys, ".pub", ".pem"),
        (client_keys, ".key", None),
    ):
        for value in values:
            path = Path(value)
            manifest.names_by_path[value] = _copy_key_file(path, suffix, root, manifest)
            if paired_suffix and path.with_suffix(paired_suffix).is_file():
                _copy_key_file(path.with_suffix(paired_suffix), paired_suffix, root, manifest)


def _copy_key_file(path: Path, suffix: str, root: Path, manifest: BackupManifest) -> str:
    """Return the name of the new entry, which is unique and ends with `suffix`."""
    directory_name = "state" if path.absolute().is_relative_to(manifest.state_dir) else "config"
    stem = path.name.removesuffix(suffix).lstrip(".") or "key"
    names = (f"{directory_name}/{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    name = next(name for name in names if not (root / name).exists())
    shutil.copyfile(path, root / name)
    return name


def _copy_models(config: Config, root: Path, manifest: BackupManifest) -> None:
    if config.model and config.model != "demo":
        _copy_model(Path(config.model), root / CONFIGURED_MODEL_NAME)
        manifest.names_by_path[config.model] = CONFIGURED_MODEL_NAME
    with ModelStore(Path(config.state_dir)).lock_models() as models:
        for model in models:
            directory = Path(model.path)
            if model.role == "current":
                manifest.current_model = directory.name
            elif not read_verified_sha256(directory):
                log.warning("warning: the %s model %s is corrupt, and is left out", model.role, model.digest)
                continue
            _copy_model(directory, root / "state/models" / directory.name)
            manifest.install_times[directory.name] = int(model.installed_at.timestamp())
    if (installed_path := Path(config.state_dir, "model")).exists() and not manifest.current_model:
        # It was copied or linked there without `model install`, so it has no name in the store.
        serial = 1 + max((int(name.partition("-")[0]) for name in manifest.install_times), default=0)
        manifest.current_model = f"{serial}-after-0-{Model.read(installed_path).digest}"
        _copy_model(installed_path, root / "state/models" / manifest.current_model)
        manifest.install_times[manifest.current_model] = int(installed_path.stat().st_mtime)


def _copy_model(source: Path, destination: Path) -> None:
    destination.mkdir(parents=True)
    for path in list_model_files(source):
        shutil.copyfile(path, destination / path.name)


def _copy_audit_trail(source_path: Path, destination_path: Path) -> None:
    """SQLite's backup API gives a consistent snapshot, and does not block the daemon's writes."""
    if not source_path.exists():
        return
    try:
        with (
            closing(sqlite3.connect(f"{source_path.as_uri()}?mode=ro", uri=True)) as source,
            closing(sqlite3.connect(destination_path)) as destination,
        ):
            source.backup(destination)
    except sqlite3.Error as error:
        raise PadError(f"{source_path} cannot be copied: {error}") from error


def _write_archive(path: Path, root: Path, manifest: BackupManifest) -> None:
    path.touch(0o600)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file_path in sorted(filter(Path.is_file, root.rglob("*"))):
            name = str(file_path.relative_to(root))
            if not ENTRY_NAME_PATTERN.fullmatch(name):
                raise PadError(f"a backup cannot contain a file named {name}; rename it")
            manifest.checksums[name] = compute_file_sha256(file_path)
            archive.write(file_path, name)
        archive.writestr(MANIFEST_NAME, msgspec.json.format(msgspec.json.encode(manifest)))
    sync_path(path)
