"""Locate, verify, read and write model directories."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec

from raspireader_pad.config import Config, load_config
from raspireader_pad.errors import ModelError
from raspireader_pad.filesystem import FileTooLargeError, read_bounded, stage_directory
from raspireader_pad.scoring.levels import derive_levels
from raspireader_pad.scoring.manifest import (
    FORMAT_VERSION,
    MIN_FORMAT_VERSION,
    HeldOutScore,
    Manifest,
    migrate_manifest,
)
from raspireader_pad.scoring.press import PolynomialSvm
from raspireader_pad.scoring.signatures import list_signature_files, verify_signature

CHECKSUM_FILE = "SHA256SUMS"
_MANIFEST_FILE = "manifest.json"
_HELD_OUT_FILE = "held_out.json"
_TRAINING_DIGESTS_FILE = "trained_on.json"
_PRESS_SVM_FILE = "press.npz"
_MAX_FILE_BYTES = 512 << 20


def locate_model(name: str | os.PathLike[str] | None, state_dir: Path | None = None) -> Path:
    """Return the model directory for `name`: a path, "demo", or None for the installed model.

    Without `state_dir`, the default configuration locates the installed model, and its `model_keys` apply.
    """
    if name is None:
        config = Config(state_dir=str(state_dir)) if state_dir else load_config()
        installed_path = Path(config.state_dir) / "model"
        if not installed_path.exists():
            raise ModelError(f"no model is installed at {installed_path}; specify one with --model")
        require_signature(installed_path, config.model_keys)
        return installed_path
    if name == "demo":
        package_directory = Path(__file__).parent.parent
        # The demo model is inside the package in a wheel, and next to it in a checkout.
        bundled_directory = package_directory / "demo_model"
        return bundled_directory if bundled_directory.is_dir() else package_directory.parent / "models/demo"
    return Path(name)


def require_signature(directory: Path, model_keys: Sequence[str], sha256: str = "") -> None:
    """Raise `ModelError` if there are `model_keys` and none signed the model in `directory`.

    Pass the `sha256` of a model that is already loaded, since the directory may have changed since.
    """
    if model_keys:
        verify_signature(directory, sha256 or _VerifyingReader(directory).sha256, model_keys)


def list_model_files(directory: Path) -> list[Path]:
    """Return the checksum file, the files that it lists and the signatures, but nothing else."""
    checksum_lines = (directory / CHECKSUM_FILE).read_bytes().splitlines()
    names = {CHECKSUM_FILE.encode(), *(line.partition(b"  ")[2] for line in checksum_lines)}
    paths = {path for path in directory.iterdir() if os.fsencode(path.name) in names and path.is_file()}
    return sorted(paths.union(list_signature_files(directory)))


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    graphs: Mapping[str, bytes] = field(repr=False)  # serialized ONNX, by member
    held_out: list[HeldOutScore] = field(repr=False)
    training_digests: frozenset[str] = field(repr=False)  # content digests of the training presentations
    press_svm: PolynomialSvm | None = None
    digest: str = ""  # of the directory that the model was read from
    stored_format: int = FORMAT_VERSION  # of that directory
    sha256: str = ""  # the full digest, which `digest` abbreviates

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read and verify a model. An older format is migrated in memory, so its digest is unchanged."""
        # Resolve once, so that all files come from one model even if a symlink is switched concurrently.
        reader = _VerifyingReader(directory.resolve())
        stored_format = reader.read_json(_MANIFEST_FILE, _FormatHeader).format
        if not MIN_FORMAT_VERSION <= stored_format <= FORMAT_VERSION:
            raise ModelError(
                f"{directory} is in model format {stored_format}, and this release reads formats "
                f"{MIN_FORMAT_VERSION} to {FORMAT_VERSION}"
            )
        manifest = migrate_manifest(reader.read_json(_MANIFEST_FILE, Manifest))
        held_out = reader.read_json(_HELD_OUT_FILE, list[HeldOutScore])
        names = {member.name for member in manifest.members}
        if missing := {name for trial in held_out for name in names - trial.raw_scores.keys()}:
            raise ModelError(f"{directory / _HELD_OUT_FILE} lacks scores of {', '.join(sorted(missing))}")
        return cls(
            derive_levels(manifest, held_out) if stored_format == 1 else manifest,
            {member.name: reader.read_bytes(f"{member.name}.onnx") for member in manifest.members},
            held_out,
            reader.read_json(_TRAINING_DIGESTS_FILE, frozenset[str]),
            reader.read_press_svm() if manifest.press else None,
            reader.sha256[:16],
            stored_format,
            reader.sha256,
        )

    def write(self, directory: Path) -> None:
        """Write the model atomically. `directory` must be absent or empty."""
        files = {
            _MANIFEST_FILE: msgspec.json.format(msgspec.json.encode(self.manifest)) + b"\n",
            _HELD_OUT_FILE: msgspec.json.encode(self.held_out),
            _TRAINING_DIGESTS_FILE: msgspec.json.encode(sorted(self.training_digests)),
            **{f"{member.name}.onnx": self.graphs[member.name] for member in self.manifest.members},
        }
        if self.press_svm:
            files[_PRESS_SVM_FILE] = self.press_svm.encode()
        checksums = "".join(f"{_compute_sha256(files[name])}  {name}\n" for name in sorted(files))
        with stage_directory(directory) as staging_directory:
            for name, content in {**files, CHECKSUM_FILE: checksums.encode()}.items():
                (staging_directory / name).write_bytes(content)

    def build_summary(self) -> dict[str, object]:
        """Return the output of `model inspect --json`: the manifest, with one list of notes and members."""
        manifest = self.manifest
        summary = {"digest": self.digest, "sha256": self.sha256, **msgspec.to_builtins(manifest)}
        del summary["apcer_notes"], summary["calibration_notes"]
        members = [*manifest.members, manifest.press] if manifest.press else manifest.members
        return summary | {
            "format": self.stored_format,
            "members": msgspec.to_builtins(members),
            "notes": manifest.notes,
        }


class _FormatHeader(msgspec.Struct):
    format: int


class _VerifyingReader:
    """Reads the files of a model directory, and verifies each against its checksum."""

    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise ModelError(f"there is no model directory at {directory}")
        self._directory = directory
        checksums = self._read_unverified(CHECKSUM_FILE)
        self._checksum_lines = set(checksums.splitlines())
        self.sha256 = _compute_sha256(checksums)

    def read_bytes(self, name: str) -> bytes:
        content = self._read_unverified(name)
        if f"{_compute_sha256(content)}  {name}".encode() not in self._checksum_lines:
            raise ModelError(
                f"{self._directory / name} does not match its checksum in {CHECKSUM_FILE}; "
                "copy the model again"
            )
        return content

    def read_json[T](self, name: str, schema: type[T]) -> T:
        try:
            return msgspec.json.decode(self.read_bytes(name), type=schema)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ModelError(f"{self._directory / name} is not valid: {error}") from error

    def read_press_svm(self) -> PolynomialSvm:
        content = self.read_bytes(_PRESS_SVM_FILE)
        try:
            return PolynomialSvm.decode(content)
        except Exception as error:  # zipfile and numpy raise many exception types for corrupt data
            raise ModelError(f"{self._directory / _PRESS_SVM_FILE} is not valid: {error}") from error

    def _read_unverified(self, name: str) -> bytes:
        path = self._directory / name
        if not path.is_file():
            raise ModelError(f"{self._directory} is an incomplete model directory: {name} is missing")
        try:
            return read_bounded(path, _MAX_FILE_BYTES, regular_only=True)
        except FileTooLargeError as error:
            raise ModelError(f"{path} is {error.strerror}") from error


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
