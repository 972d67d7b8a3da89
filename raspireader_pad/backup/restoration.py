"""Restore a backup: unpack and validate all of it, then move it into place. No existing file is deleted."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import msgspec
import tomlkit

from raspireader_pad.backup.contents import (
    CONFIG_NAME,
    PLAIN_STATE_FILE_NAMES,
    BackupManifest,
    read_backed_up_config,
    relocate_paths,
    validate_contents,
)
from raspireader_pad.backup.extraction import extract_entries, read_manifest
from raspireader_pad.config import DEFAULT_CONFIG, Config, load_config
from raspireader_pad.errors import ConfigError, PadError, ServiceError
from raspireader_pad.filesystem import FileLock, expand_user, sync_path
from raspireader_pad.service.audit import DATABASE_FILE_NAME, create_change_record, read_audit_records
from raspireader_pad.service.audit_database import AuditDatabase
from raspireader_pad.service.lifecycle import DAEMON_LOCK_FILE_NAME

# These are replaced even if the backup lacks them, so that no state of two readers is mixed.
_REPLACED_STATE_NAMES = (
    *PLAIN_STATE_FILE_NAMES,
    *(f"{DATABASE_FILE_NAME}{suffix}" for suffix in ("", "-wal", "-shm")),
    "models",
    "model",
)


@dataclass(frozen=True)
class Restoration:
    """The field names are the `--json` keys of `restore`."""

    reader_id: str
    created_at: datetime
    model: str | None
    state_dir: str
    replaced: list[str]  # the directories that now hold the files that were replaced


def restore_backup(
    archive_path: Path, config_path: Path | None, state_dir: str | None, *, overwrite: bool = False
) -> Restoration:
    manifest = read_manifest(archive_path)
    config_file = (config_path or DEFAULT_CONFIG).absolute()
    existing_config = _read_existing_config(config_file)
    if not state_dir and existing_config and existing_config.state_dir != Config().state_dir:
        state_dir = existing_config.state_dir
    state_directory = Path(expand_user(state_dir or manifest.state_dir)).absolute()
    roots = {"state": state_directory, "config": config_file.parent}

    def get_destination(name: str) -> Path:
        root_name, _, relative_name = name.partition("/")
        return config_file if name == CONFIG_NAME else roots[root_name] / relative_name

    # In the same file system, so that the state moves into place by renaming.
    staging_parent = next(path for path in (state_directory, *state_directory.parents) if path.exists())
    with TemporaryDirectory(prefix=".partial-", dir=staging_parent) as staging_directory:
        root = Path(staging_directory)
        extract_entries(archive_path, manifest, root)
        try:
            digest = validate_contents(root, manifest)
        except PadError as error:
            cause = str(error).replace(f"{root}/", "")
            raise PadError(f"{archive_path} is not a valid backup: {cause}; nothing was restored") from error
        _prepare_state(root / "state", manifest, digest)
        _rewrite_config(root, manifest, get_destination)
        sources = {get_destination(str(path.relative_to(root))): path for path in sorted(root.glob("*/*"))}
        candidates = {*sources, *(state_directory / name for name in _REPLACED_STATE_NAMES)}
        if not overwrite:
            _require_no_data(candidates, config_file if existing_config == Config() else None)
        state_directory.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(state_directory / DAEMON_LOCK_FILE_NAME) as lock:
            if not lock.acquire():
                raise ServiceError(
                    f"a daemon is running on {state_directory};"
                    " stop it first: sudo systemctl stop raspireader-pad"
                )
            existing_paths = sorted(filter(os.path.lexists, candidates))
            replaced_directories = _move_into_place(sources, existing_paths, state_directory.stat())
    return Restoration(
        manifest.reader_id, manifest.created_at, digest, str(state_directory), replaced_directories
    )


def _read_existing_config(path: Path) -> Config | None:
    try:
        return load_config(path)
    except ConfigError:  # it is absent, or so damaged that a restore is the remedy
        return None


def _prepare_state(directory: Path, manifest: BackupManifest, digest: str | None) -> None:
    for name, install_time in manifest.install_times.items():
        os.utime(directory / "models" / name, (install_time, install_time))
    if manifest.current_model:
        (directory / "model").symlink_to(Path("models", manifest.current_model))
    database = AuditDatabase(directory)
    try:
        settings = {"backup_created_at": manifest.created_at.isoformat(), "reader_id": manifest.reader_id}
        database.write_records([create_change_record("restore", digest, settings)], max_records=1)
    finally:
        database.close()


def _rewrite_config(root: Path, manifest: BackupManifest, get_destination: Callable[[str], Path]) -> None:
    """Set the paths that move, and the `reader_id` if this host's name differs. Comments are preserved."""
    path = root / CONFIG_NAME
    if not path.exists():
        return
    old_config = read_backed_up_config(root)
    new_config = relocate_paths(old_config, manifest, get_destination)
    new_settings = msgspec.to_builtins(new_config) | {"reader_id": manifest.reader_id}
    document = tomlkit.parse(path.read_text("utf-8-sig"))
    for key, old_value in msgspec.to_builtins(old_config).items():
        if new_settings[key] != old_value:
            document[key] = new_settings[key]
    path.write_text(tomlkit.dumps(document), "utf-8")


def _require_no_data(paths: Iterable[Path], default_config_file: Path | None) -> None:
    """A new installation has a configuration of defaults and a trail with no verdicts. Neither is data."""
    conflicts = [
        str(path)
        for path in sorted(filter(os.path.lexists, paths))
        if path != default_config_file
        and not (path.name.startswith(DATABASE_FILE_NAME) and _is_trail_empty(path.parent))
    ]
    if conflicts:
        raise PadError(
            f"these already exist: {', '.join(conflicts)};"
            " pass --overwrite to replace them. Nothing was restored"
        )


def _is_trail_empty(state_directory: Path) -> bool:
    try:
        return not list(read_audit_records(state_directory, last=1))
    except ServiceError:
        return False


def _move_into_place(
    sources: Mapping[Path, Path], existing_paths: Iterable[Path], owner: os.stat_result
) -> list[str]:
    """Move `existing_paths` aside, and each source to its key in `sources`. Undo it all on failure."""
    aside_directories: dict[Path, str] = {}
    with ExitStack() as undo_stack:

        def move_path(source: Path, destination: Path) -> None:
            shutil.move(source, destination)
            undo_stack.callback(shutil.move, destination, source)

        for path in existing_paths:
            if path.parent not in aside_directories:
                prefix = f"before-restore-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
                aside_directories[path.parent] = mkdtemp(prefix=prefix, dir=path.parent)
                undo_stack.callback(os.rmdir, aside_directories[path.parent])
            move_path(path, Path(aside_directories[path.parent], path.name))
        for destination, source in sources.items():
            if not destination.parent.exists():
                destination.parent.mkdir(parents=True)
                destination.parent.chmod(0o755)
            _set_modes(source)
            move_path(source, destination)
            # Only root may read a signing key, and the service must not be able to change its configuration.
            is_service_file = source.parent.name == "state" or source.suffix == ".key_secret"
            for path in destination, *destination.rglob("*"):
                if os.geteuid() == 0 and is_service_file and source.suffix != ".pem":
                    os.lchown(path, owner.st_uid, owner.st_gid)
                if not path.is_symlink():
                    sync_path(path)
        for directory in {path.parent for path in sources}:
            sync_path(directory)
        undo_stack.pop_all()
    return list(aside_directories.values())


def _set_modes(source: Path) -> None:
    for path in () if source.is_symlink() else (source, *source.rglob("*")):
        is_private = path == source and path.suffix in (".key_secret", ".pem", ".sqlite3", ".json")
        path.chmod(0o755 if path.is_dir() else 0o600 if is_private else 0o644)
