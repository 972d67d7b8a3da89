"""Install and roll back models. `STATE_DIR/model` is a symlink to a directory under `STATE_DIR/models`.

A directory is copied, verified and synced before it is renamed into the store, and the symlink is replaced
atomically. After a crash or power loss, the symlink therefore points to the complete old or new model.
"""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from raspireader_pad.errors import ModelError
from raspireader_pad.filesystem import FileLock, sync_path
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.model import Model, list_model_files
from raspireader_pad.scoring.signatures import list_signature_files

MAX_RETAINED_MODELS = 5  # the current model and its rollback targets

# A directory name holds the model's serial number, its predecessor's, and its digest. The history
# therefore needs no index file, which could become inconsistent with the symlink.
DIRECTORY_NAME_PATTERN = re.compile(r"(\d+)-after-(\d+)-([0-9a-f]+)")
_STAGING_NAME = ".partial"

ModelValidator = Callable[[Path], None]  # raises if the model in that directory is incompatible


@dataclass(frozen=True)
class InstalledModel:
    digest: str
    role: Literal["current", "previous", "withdrawn"]
    installed_at: datetime
    path: str


class _DirectoryName(NamedTuple):
    serial: int
    previous_serial: int  # 0 for the first model
    digest: str


class ModelStore:
    def __init__(self, state_dir: Path) -> None:
        self._current_link = state_dir / "model"
        self._models_directory = state_dir / "models"

    def install(self, source: Path, validate: ModelValidator) -> str:
        """Make the model in `source` the current one, and return its digest."""
        model = Model.read(source)
        digest = model.digest
        self._models_directory.mkdir(parents=True, exist_ok=True)
        with self._lock_store() as staging_directory:
            _copy_model(source.resolve(), staging_directory)
            validate(staging_directory)  # first, so that ONNX Runtime never parses an untrusted model
            if (copy := Detector(staging_directory).model).sha256 != model.sha256:
                raise ModelError(
                    f"{source} changed while it was being copied: digest {copy.digest}, expected {digest}"
                )
            current_directory = next(iter(self._read_history()), None)
            if current_directory and read_verified_sha256(current_directory) == model.sha256:
                for path in list_signature_files(staging_directory):  # it may have been signed since
                    path.replace(current_directory / path.name)
                sync_path(current_directory)
                return digest
            serial = max(self._list_directories(), default=0) + 1
            previous_serial = _parse_directory_name(current_directory).serial if current_directory else 0
            directory = self._models_directory / f"{serial}-after-{previous_serial}-{digest}"
            staging_directory.rename(directory)
            sync_path(self._models_directory)
            self._replace_link(directory)
            self._prune_models(staging_directory)
        return digest

    def rollback(self, validate: ModelValidator) -> str:
        """Restore the model that the current one replaced, and return its digest."""
        if self._models_directory.is_dir():
            with self._lock_store():
                if len(history := self._read_history()) > 1:
                    previous_directory = history[1]
                    validate(previous_directory)
                    digest = Detector(previous_directory).model.digest
                    self._replace_link(previous_directory)
                    return digest
        raise ModelError(f"there is no earlier model in {self._models_directory} to roll back to")

    def list_models(self) -> tuple[InstalledModel, ...]:
        """Return the current model, its predecessors from newest to oldest, then rolled-back models."""
        history = self._read_history()
        withdrawn = [path for _, path in sorted(self._list_directories().items()) if path not in history]
        return tuple(
            InstalledModel(
                _parse_directory_name(path).digest,
                "withdrawn" if path in withdrawn else "current" if path == history[0] else "previous",
                datetime.fromtimestamp(int(path.stat().st_mtime), UTC),
                str(path),
            )
            for path in (*history, *withdrawn)
        )

    @contextmanager
    def lock_models(self) -> Iterator[tuple[InstalledModel, ...]]:
        """Yield the result of `list_models`, and block installs and rollbacks until the block ends."""
        if not self._models_directory.is_dir():
            yield ()
            return
        with self._lock_store():
            yield self.list_models()

    def _list_directories(self) -> dict[int, Path]:
        """Return the model directories by serial number."""
        paths = self._models_directory.iterdir() if self._models_directory.is_dir() else ()
        return {
            _parse_directory_name(path).serial: path
            for path in paths
            if DIRECTORY_NAME_PATTERN.fullmatch(path.name)
        }

    def _read_history(self) -> tuple[Path, ...]:
        """Return the current model's directory, then those of its predecessors."""
        directories, history = self._list_directories(), []
        current_name = self._current_link.resolve().name
        serial = next((serial for serial, path in directories.items() if path.name == current_name), 0)
        while directory := directories.pop(serial, None):
            history.append(directory)
            serial = _parse_directory_name(directory).previous_serial
        return tuple(history)

    def _replace_link(self, directory: Path) -> None:
        temporary_link = self._models_directory / f"{_STAGING_NAME}-link"
        temporary_link.unlink(missing_ok=True)
        temporary_link.symlink_to(directory.relative_to(self._current_link.parent))
        temporary_link.replace(self._current_link)
        sync_path(self._current_link.parent)

    def _prune_models(self, staging_directory: Path) -> None:
        retained = self._read_history()[:MAX_RETAINED_MODELS]
        for directory in set(self._list_directories().values()) - set(retained):
            directory.rename(staging_directory)  # a partly deleted directory must not have a model's name
            shutil.rmtree(staging_directory)

    @contextmanager
    def _lock_store(self) -> Iterator[Path]:
        """Block until the store is locked. Yield an unused staging path, which is deleted on exit."""
        if self._current_link.exists() and not self._current_link.is_symlink():
            raise ModelError(
                f"{self._current_link} is not a symlink created by model install; move it elsewhere first"
            )
        staging_directory = self._models_directory / _STAGING_NAME
        with FileLock(self._models_directory, is_directory=True) as lock:
            lock.acquire(math.inf)
            os.fchmod(lock.fileno(), 0o755)
            shutil.rmtree(staging_directory, ignore_errors=True)
            try:
                yield staging_directory
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)


def _parse_directory_name(directory: Path) -> _DirectoryName:
    serial, _, previous_serial, digest = directory.name.split("-")
    return _DirectoryName(int(serial), int(previous_serial), digest)


def read_verified_sha256(directory: Path) -> str | None:
    """Return the model's full digest, or None if the model is corrupt."""
    try:
        return Model.read(directory).sha256
    except ModelError:
        return None


def _copy_model(source: Path, destination: Path) -> None:
    """Copy only the model's own files, and make them readable by the service regardless of the umask."""
    destination.mkdir()
    for path in list_model_files(source):
        copied_path = Path(shutil.copyfile(path, destination / path.name))
        copied_path.chmod(0o644)
        sync_path(copied_path)
    destination.chmod(0o755)
    sync_path(destination)
