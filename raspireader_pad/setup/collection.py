"""A collection: a dataset directory of pseudonymous, labelled captures, indexed by `collection.json`."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.files import read_file
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.filesystem import FileLock, stage_directory, write_atomically
from raspireader_pad.presentation import Presentation
from raspireader_pad.profile import Processing, is_same_resolution
from raspireader_pad.setup.collection_plan import (
    CaptureStep,
    CollectionPlan,
    CollectionStatistics,
    compute_collection_statistics,
)
from raspireader_pad.setup.export import ExportRecord, export_files
from raspireader_pad.verdict import Reason

INDEX_FILE_NAME = "collection.json"
_MAX_INDEX_BYTES = 16 << 20
_REVIEWED_PREFIX = "kept="  # no step name contains an equals sign
_PSEUDONYM_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # excludes visually ambiguous characters
_PSEUDONYM_PATTERN = re.compile(r"p-[a-z0-9]{6}")


class _Action(Struct):
    description: str
    step_names: list[str]


class _PersonRecord(Struct):
    skipped_steps: list[str] = field(default_factory=list, name="skipped")
    digests: dict[str, str] = {}  # content digest by step name or kept capture's name, in capture order
    actions: list[_Action] = []  # oldest first, for undo
    review_only: bool = False  # created for kept captures, so the plan does not apply

    def __post_init__(self) -> None:
        """Add the actions that an earlier release did not record.

        Their order is unknown, so skips come last: undoing one deletes nothing.
        """
        recorded = {name for action in self.actions for name in action.step_names}
        self.actions += [
            _Action(f"the capture {name}", [name]) for name in self.digests if name not in recorded
        ]
        if names := [name for name in self.skipped_steps if name not in recorded]:
            self.actions.append(_Action(f"the skip of {', '.join(names)}", names))


class PersonProgress(NamedTuple):
    captured_count: int
    skipped_count: int
    step_count: int
    reviewed_count: int

    def __str__(self) -> str:
        parts = [f"{self.captured_count} of {self.step_count} captured"] if self.step_count else []
        parts += [f"{self.skipped_count} skipped"] if self.skipped_count else []
        parts += [f"{self.reviewed_count} from review"] if self.reviewed_count else []
        return ", ".join(parts) or "no captures"


class _CollectionIndex(Struct):
    """The schema of collection.json."""

    plan: CollectionPlan
    simulated: bool | None = None  # None until the first capture
    ppi: float | None = None
    processing: Processing = Processing()  # of the captures from cameras
    people: dict[str, _PersonRecord] = {}
    exports: list[ExportRecord] = []

    def __post_init__(self) -> None:
        for person in self.people:
            if not _PSEUDONYM_PATTERN.fullmatch(person):
                raise ValueError(f"invalid pseudonym {person!r}, expected {_PSEUDONYM_PATTERN.pattern}")


@contextmanager
def open_collection(directory: Path, plan: CollectionPlan | None = None) -> Iterator["Collection"]:
    """Open a collection under an exclusive lock. If it does not exist and `plan` is given, create it."""
    if not (directory / INDEX_FILE_NAME).is_file():
        if plan is None:
            raise DataError(f"{directory} is not a collection: it has no {INDEX_FILE_NAME}")
        with stage_directory(directory, mode=0o700) as staging_directory:
            content = msgspec.json.encode(_CollectionIndex(plan))
            write_atomically(staging_directory / INDEX_FILE_NAME, content, mode=0o600)
    with FileLock(directory.resolve(), is_directory=True) as lock:
        if not lock.acquire():
            raise DataError(f"{directory} is in use by another collect or setup process; stop that first")
        yield Collection(directory)


def read_stored_plan(directory: Path) -> CollectionPlan:
    """Return the collection's plan, or the default plan if there is no collection yet."""
    return Collection(directory).plan if (directory / INDEX_FILE_NAME).is_file() else CollectionPlan()


class Collection:
    """Progress is derived from the capture directories, so collection can resume after any interruption.

    A `person` parameter is a pseudonym.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        index_path = directory / INDEX_FILE_NAME
        try:
            self._index = msgspec.json.decode(read_file(index_path, _MAX_INDEX_BYTES), type=_CollectionIndex)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise DataError(f"{index_path} is corrupt: {error}") from error

    @property
    def plan(self) -> CollectionPlan:
        return self._index.plan

    @property
    def people(self) -> list[str]:
        return list(self._index.people)

    def set_plan(self, plan: CollectionPlan) -> None:
        self._index.plan = plan
        self._save_index()

    def add_person(self) -> str:
        """Return a new pseudonym. It is random, so it identifies nobody and collections can be merged."""
        person = _generate_pseudonym()
        self._index.people.setdefault(person, _PersonRecord())
        self._save_index()
        return person

    def resolve_pseudonym(self, text: str) -> str:
        """Return the pseudonym that `text` denotes, ignoring case and the `p-` prefix."""
        person = "p-" + text.strip().lower().removeprefix("p-")
        if person not in self._index.people:
            raise DataError(f"unknown pseudonym {text!r} in {self.directory}")
        return person

    def list_remaining_steps(self, person: str) -> list[CaptureStep]:
        skipped_steps = self._index.people[person].skipped_steps
        return [
            step
            for step in self._list_steps(person)
            if step.name not in skipped_steps and not self._is_captured(person, step)
        ]

    def get_progress(self, person: str) -> PersonProgress:
        steps = self._list_steps(person)
        captured_count = sum(self._is_captured(person, step) for step in steps)
        skipped_count = len(steps) - captured_count - len(self.list_remaining_steps(person))
        return PersonProgress(
            captured_count, skipped_count, len(steps), len(self.list_reviewed_names([person]))
        )

    def list_reviewed_names(self, people: list[str]) -> set[str]:
        """Return the names of the kept captures that were added for `people`."""
        names = (name for person in people for name in self._index.people[person].digests)
        return {name.removeprefix(_REVIEWED_PREFIX) for name in names if name.startswith(_REVIEWED_PREFIX)}

    def get_digests(self) -> dict[str, str]:
        """Return each capture's content digest, by the name of its directory."""
        return {
            f"{person}_{name}": digest
            for person, record in self._index.people.items()
            for name, digest in record.digests.items()
        }

    def skip_steps(self, person: str, description: str) -> None:
        """Skip the remaining impressions of the finger or material with this `description`."""
        record = self._index.people[person]
        if names := [
            step.name for step in self.list_remaining_steps(person) if step.description == description
        ]:
            record.skipped_steps += names
            record.actions.append(_Action(f"the skip of the {description}", names))
            self._save_index()

    def add_capture(self, person: str, step: CaptureStep, presentation: Presentation) -> None:
        """Raises `UnscorableError` for a duplicate."""
        action = _Action(f"capture {step.impression + 1} of the {step.description}", [step.name])
        self._store_capture(person, presentation, step.material, f"{person}-{step.finger}", action)

    def add_reviewed_capture(
        self, person: str | None, kept_name: str, material: str | None, presentation: Presentation
    ) -> str:
        """Add a kept capture, as live if `material` is None. Return `person`, or a new one if it is None."""
        person = person or _generate_pseudonym()
        label = f"a spoof ({material})" if material else "live"
        action = _Action(f"the labelling of {kept_name} as {label}", [_REVIEWED_PREFIX + kept_name])
        self._store_capture(person, presentation, material, None, action)
        return person

    def describe_last_action(self, person: str) -> str | None:
        actions = self._index.people[person].actions
        return actions[-1].description if actions else None

    def undo_last_action(self, person: str) -> str | None:
        """Reverse the person's last capture, skip or review. Return its description, if there is one."""
        record = self._index.people[person]
        if not record.actions:
            return None
        action = record.actions.pop()
        record.skipped_steps = [name for name in record.skipped_steps if name not in action.step_names]
        for name in action.step_names:
            if record.digests.pop(name, None):
                for path in self._find_capture_paths(person):
                    if path.name == f"{person}_{name}":
                        shutil.rmtree(path)
        self._save_index()
        return action.description

    def _store_capture(
        self,
        person: str,
        presentation: Presentation,
        material: str | None,
        finger: str | None,
        action: _Action,
    ) -> None:
        digest = compute_content_digest(presentation)
        if any(digest in record.digests.values() for record in self._index.people.values()):
            raise UnscorableError(Reason.WRONG_INPUT, "the presentation is a duplicate of an earlier capture")
        simulated = presentation.meta.simulated
        if self._index.simulated not in (None, simulated):
            raise DataError(
                f"cannot mix real and simulated captures in {self.directory}; choose another directory"
            )
        ppi, collection_ppi = presentation.meta.ppi, self._index.ppi
        if ppi and collection_ppi and not is_same_resolution(ppi, collection_ppi):
            raise DataError(
                f"the capture is at {ppi:g} ppi, expected {collection_ppi:g} ppi as in {self.directory}; "
                "a model takes one resolution, so restore the reader's settings or choose another directory"
            )
        self._bind_processing(presentation)
        meta = replace(
            presentation.meta,
            label="spoof" if material else "live",
            material=material,
            subject=person,
            finger=finger,
        )
        [name] = action.step_names
        labelled = Presentation(presentation.views, meta, presentation.press)
        save_presentation(labelled, self._get_capture_path(person, material, name), compact=True)
        self._index.simulated, self._index.ppi = simulated, collection_ppi or ppi
        record = self._index.people.setdefault(person, _PersonRecord(review_only=True))
        record.digests[name] = digest
        record.actions.append(action)
        self._save_index()

    def _bind_processing(self, presentation: Presentation) -> None:
        """Record the first capture's image processor settings, and require them of every later one."""
        profile, expected = presentation.meta.profile, self._index.processing
        if not (profile and profile.cameras):
            return
        if self._index.simulated is None:
            self._index.processing = profile.processing
        elif profile.processing != expected:
            raise DataError(
                f"the capture has the processing stages {profile.processing.list_enabled_stages()}, expected"
                f" {expected.list_enabled_stages()} as in {self.directory}; choose another directory"
            )

    def compute_statistics(self) -> CollectionStatistics:
        live_subjects, spoof_subjects = (
            [_parse_pseudonym(path) for path in self.directory.glob(pattern)]
            for pattern in ("live/p-*", "spoof/*/p-*")
        )
        return compute_collection_statistics(self.plan, live_subjects, spoof_subjects)

    def export_to(self, destination: Path | BinaryIO, *, as_png: bool = False) -> None:
        """Copy the collection to a new directory, or to a stream as a tar archive, and record the export."""
        self._delete_partial_writes()
        record = export_files(self.directory, [self.directory], destination, self.people, as_png=as_png)
        self._index.exports.append(record)
        self._save_index()

    def erase_people(self, people: list[str]) -> list[ExportRecord]:
        """Delete the captures and pseudonyms of `people`, and return the exports that still contain them."""
        affected_exports = [export for export in self._index.exports if set(export.people) & set(people)]
        self._delete_partial_writes()
        for person in people:
            for path in self._find_capture_paths(person):
                shutil.rmtree(path)
            del self._index.people[person]
        for export in affected_exports:
            export.people = [person for person in export.people if person not in people]
        if not self._index.people:
            self._index.simulated = self._index.ppi = None
        self._save_index()
        return affected_exports

    def find_untracked_files(self) -> list[Path]:
        """Return the files that belong to no person in the index. `erase_people` does not delete them."""
        files = (
            path for path in self.directory.rglob("*") if path.is_file() and path.name != INDEX_FILE_NAME
        )
        return [file for file in files if _parse_pseudonym(file.parent) not in self._index.people]

    def _list_steps(self, person: str) -> list[CaptureStep]:
        return [] if self._index.people[person].review_only else self.plan.list_steps()

    def _is_captured(self, person: str, step: CaptureStep) -> bool:
        return self._get_capture_path(person, step.material, step.name).is_dir()

    def _get_capture_path(self, person: str, material: str | None, name: str) -> Path:
        return self.directory / (f"spoof/{material}" if material else "live") / f"{person}_{name}"

    def _find_capture_paths(self, person: str) -> list[Path]:
        return [path for path in self.directory.rglob(f"{person}_*") if path.is_dir()]

    def _delete_partial_writes(self) -> None:
        """A power failure can leave a partial capture, whose name has no pseudonym to erase it by."""
        for path in sorted(self.directory.rglob(".partial-*"), reverse=True):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _save_index(self) -> None:
        content = msgspec.json.format(msgspec.json.encode(self._index))
        write_atomically(self.directory / INDEX_FILE_NAME, content, mode=0o600)


def _generate_pseudonym() -> str:
    return "p-" + "".join(secrets.choice(_PSEUDONYM_ALPHABET) for _ in range(6))


def _parse_pseudonym(capture_path: Path) -> str:
    return capture_path.name.rpartition("_")[0]
