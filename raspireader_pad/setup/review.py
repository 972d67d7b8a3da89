"""The captures that the daemon keeps: list them, label them into a collection, export and erase them."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from raspireader_pad.datasets.storage import load_presentation
from raspireader_pad.errors import ConfigError, DataError
from raspireader_pad.filesystem import read_bounded, write_atomically
from raspireader_pad.presentation import Label
from raspireader_pad.scoring.manifest import UNSPECIFIED_MATERIAL
from raspireader_pad.service.captures import CAPTURE_NAME_PATTERN, find_kept_captures, get_captures_directory
from raspireader_pad.service.lifecycle import DAEMON_LOCK_FILE_NAME
from raspireader_pad.setup.collection import INDEX_FILE_NAME, Collection
from raspireader_pad.setup.collection_plan import parse_material
from raspireader_pad.setup.export import ExportRecord, export_files
from raspireader_pad.setup.image_quality import validate_quality
from raspireader_pad.setup.training_job import TrainingJob

NEW_PERSON = "new"
EXPORTS_FILE_NAME = "kept-exports.json"
_MAX_EXPORTS_BYTES = 16 << 20


@dataclass(frozen=True)
class KeptCapture:
    name: str  # TIME-RECORD-VERDICT, without any suffix that an operator added
    time: str
    verdict: str  # the daemon's, at that time
    path: Path


class KeptCaptures:
    """The daemon may add or prune captures in `directory` at any time."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def list_captures(self) -> list[KeptCapture]:
        """Return the captures, oldest first. Raises `PermissionError` instead of reporting none."""
        with suppress(FileNotFoundError):
            self.directory.iterdir()
        return [
            KeptCapture(match[0], match["time"], match["verdict"], path)
            for path in find_kept_captures(self.directory)
            if (match := CAPTURE_NAME_PATTERN.match(path.name))
        ]

    def is_recognized(self) -> bool:
        """Return whether the directory is no collection, and has kept captures or is the daemon's."""
        if (self.directory / INDEX_FILE_NAME).exists() or not self.directory.is_dir():
            return False
        state_dir = self.directory.resolve().parent
        is_daemons = (
            state_dir / DAEMON_LOCK_FILE_NAME
        ).exists() and self.directory.resolve() == get_captures_directory(state_dir)
        return is_daemons or bool(self.list_captures())

    def list_unreviewed(self, collection_directory: Path) -> list[KeptCapture]:
        reviewed_names = set()
        if (collection_directory / INDEX_FILE_NAME).is_file():
            collection = Collection(collection_directory)
            reviewed_names = collection.list_reviewed_names(collection.people)
        return [capture for capture in self.list_captures() if capture.name not in reviewed_names]

    def find_capture(self, name: str) -> KeptCapture:
        return self.find_captures([name])[0]

    def find_captures(self, names: Iterable[str]) -> list[KeptCapture]:
        """Return the captures in the order of `names`, without duplicates, from one directory scan."""
        captures_by_name = {
            name: capture
            for capture in reversed(self.list_captures())
            for name in (capture.name, capture.path.name)
        }
        try:
            return list(dict.fromkeys(captures_by_name[name] for name in names))
        except KeyError as error:
            raise DataError(
                f"there is no kept capture {error.args[0]!r} in {self.directory}; it may have expired"
            ) from None

    def add_to_collection(
        self, capture: KeptCapture, collection: Collection, pseudonym: str, label: Label, material_text: str
    ) -> str:
        """Copy a capture into `collection`, and return its pseudonym. `pseudonym` may be `NEW_PERSON`."""
        if label == "live" and material_text:
            raise ConfigError(
                f"label is live, but material is {material_text!r}; only a spoof has a material"
            )
        material = parse_material(material_text or UNSPECIFIED_MATERIAL) if label == "spoof" else None
        person = None if pseudonym == NEW_PERSON else collection.resolve_pseudonym(pseudonym)
        presentation = load_presentation(capture.path)
        validate_quality(presentation, presentation.meta.profile)
        return collection.add_reviewed_capture(person, capture.name, material, presentation)

    def export_to(self, destination: Path | BinaryIO, *, as_png: bool = False) -> int:
        """Copy the captures, record the export, and return their count."""
        exports, captures = self._read_exports(), self.list_captures()
        paths, names = [capture.path for capture in captures], [capture.name for capture in captures]
        exports.append(export_files(self.directory, paths, destination, names, as_png=as_png))
        exports_path = self.directory / EXPORTS_FILE_NAME
        exports_path.unlink(missing_ok=True)  # `write_atomically` would follow a link
        write_atomically(exports_path, msgspec.json.encode(exports), mode=0o600)
        return len(captures)

    def erase_captures(self, names: set[str] | None = None) -> list[ExportRecord]:
        """Delete the captures in `names`, or all if it is None. Return the exports that contain any."""
        exports = self._read_exports()
        paths = [capture.path for capture in self.list_captures() if names is None or capture.name in names]
        for path in [*paths, *(self.directory.glob(".partial-*/") if names is None else ())]:
            with suppress(FileNotFoundError):  # the daemon pruned it
                shutil.rmtree(path)
        return [export for export in exports if names is None or names.intersection(export.people)]

    def _read_exports(self) -> list[ExportRecord]:
        path = self.directory / EXPORTS_FILE_NAME
        try:
            content = read_bounded(path, _MAX_EXPORTS_BYTES, regular_only=True)
            return msgspec.json.decode(content, type=list[ExportRecord])
        except FileNotFoundError:
            return []
        except msgspec.DecodeError as error:
            raise DataError(f"{path} is corrupt: {error}") from error


def erase_people(collection: Collection, people: list[str], kept: KeptCaptures) -> list[ExportRecord]:
    """Erase `people` from `collection`, with their kept captures and any crops that training left.

    Return the exports that still contain them.
    """
    TrainingJob(collection.directory).delete_crops()
    names = collection.list_reviewed_names(people)
    kept_exports = kept.erase_captures(names) if names else []
    return collection.erase_people(people) + kept_exports
