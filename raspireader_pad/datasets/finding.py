"""Find the presentations of a dataset and their metadata, without decoding any image."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from raspireader_pad.datasets.layout import (
    MANIFEST_FILENAME,
    DatasetScan,
    PresentationFiles,
    locate_presentation,
    normalize_path,
    scan_tree,
)
from raspireader_pad.datasets.manifest import ManifestIndex, get_row_target
from raspireader_pad.datasets.metadata import find_label, normalize_name
from raspireader_pad.datasets.storage import (
    MergedMetadata,
    classify_files,
    decode_presentation,
    merge_metadata,
)
from raspireader_pad.datasets.subjects import DatasetPath, InferredFields, infer_fields
from raspireader_pad.datasets.tables import Row
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.presentation import Meta, Presentation

log = logging.getLogger(__name__)
_MAX_LISTED_PATHS = 5
_SUBJECT_EXAMPLE_COUNT = 3


class SampleContents(NamedTuple):
    has_views: bool
    has_press: bool


@dataclass(frozen=True)
class Sample:
    """A stored presentation that is not yet decoded. `load` raises `load_error`, if there is one."""

    path: Path
    meta: Meta = field(hash=False)
    load_error: UnscorableError | None = field(default=None, compare=False)
    include_press: bool = True

    def load(self) -> Presentation:
        if self.load_error:
            raise self.load_error
        return decode_presentation(
            locate_presentation(self.path), self.meta, include_press=self.include_press
        )

    def drop_press(self) -> "Sample":
        """Return a copy that loads without its press clip."""
        return replace(self, include_press=False)

    def inspect_contents(self) -> SampleContents:
        """Decode nothing. An unreadable sample counts as a still, so that it is loaded and fails as one."""
        try:
            views, clips = classify_files(locate_presentation(self.path))
        except UnscorableError:
            return SampleContents(has_views=True, has_press=False)
        return SampleContents(has_views=bool(views), has_press=bool(clips) and self.include_press)


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    subject_summary: str  # how many subjects there are and where they come from, with examples
    warnings: list[str]  # files, rows and columns that were not used


class _DatasetEntry(NamedTuple):
    files: PresentationFiles
    manifest_rows: list[list[Row]]


class _ResolvedEntry(NamedTuple):
    path: DatasetPath
    metadata: MergedMetadata  # with the declared subject only
    inferred: InferredFields

    @property
    def subject(self) -> str | None:
        return self.metadata.meta.subject or self.inferred.subject


def find_samples(root: Path) -> list[Sample]:
    """Return every presentation at or under `root`, sorted by path. Labels and subjects may be missing."""
    return _log_warnings(_find_dataset(root, None, require_labels=False)).samples


def find_labelled_samples(root: Path, subject_pattern: str | None = None) -> list[Sample]:
    """Return the samples of `find_labelled_dataset`, and log its warnings."""
    return _log_warnings(find_labelled_dataset(root, subject_pattern)).samples


def find_labelled_dataset(root: Path, subject_pattern: str | None = None) -> Dataset:
    """Raise DataError if any label or subject is missing, invalid or ambiguous.

    `subject_pattern` is a regular expression that replaces the inference of subjects from paths.
    """
    return _find_dataset(root, subject_pattern, require_labels=True)


def _log_warnings(dataset: Dataset) -> Dataset:
    for warning in dataset.warnings:
        log.warning("%s", warning)
    return dataset


def _find_dataset(root: Path, subject_pattern: str | None, *, require_labels: bool) -> Dataset:
    scan = _scan_root(root)
    index = ManifestIndex(scan.manifest_files)
    entries, orphan_rows = _match_manifest_rows(scan, index)
    warnings = [*index.list_warnings(), *_describe_skipped_files(scan, entries, orphan_rows)]
    if not entries:
        message = f"{root} contains no presentation: no image, and no directory with a direct or ftir view"
        raise DataError(". ".join([message, *warnings]))
    resolved = _resolve_entries(scan.root, entries, subject_pattern)
    if require_labels:
        _reject_renamed_files(entries, orphan_rows)
        _validate_labels(entries, [item.metadata for item in resolved])
        _validate_subjects(resolved, subject_pattern, warnings)
    samples = [
        Sample(
            entry.files.path,
            structs.replace(item.metadata.meta, subject=item.subject),
            item.metadata.load_error,
        )
        for entry, item in zip(entries, resolved, strict=True)
    ]
    return Dataset(samples, _summarize_subjects(resolved), warnings)


def _scan_root(root: Path) -> DatasetScan:
    try:
        root.lstat()
        root = root.parent if root.name.lower() == MANIFEST_FILENAME else root
        return scan_tree(root) if root.is_dir() else DatasetScan(root, [locate_presentation(root)])
    except FileNotFoundError:
        raise DataError(f"{root} does not exist") from None
    except OSError as error:
        raise DataError(f"{root} cannot be read: {error.strerror}") from None


def _match_manifest_rows(scan: DatasetScan, index: ManifestIndex) -> tuple[list[_DatasetEntry], list[Row]]:
    """Return each presentation with its manifest rows, and the orphan rows that match no presentation."""
    entries = {
        normalize_path(files.path): _DatasetEntry(files, index.find_rows(files))
        for files in scan.presentations
    }
    matched_rows = {row for entry in entries.values() for rows in entry.manifest_rows for row in rows}
    orphan_rows = []
    for path, manifest in zip(scan.manifest_files, index.scanned_manifests, strict=True):
        for row in (row for row in manifest.rows if row not in matched_rows):
            # A row may refer to a path outside its manifest's directory, and outside the scanned tree.
            if files := _find_presentation_at(get_row_target(row, path.parent)):
                entries[normalize_path(files.path)] = _DatasetEntry(files, index.find_rows(files, manifest))
            else:
                orphan_rows.append(row)
    return [entries[path] for path in sorted(entries, key=lambda path: path.parts)], orphan_rows


def _find_presentation_at(path: Path) -> PresentationFiles | None:
    try:
        return locate_presentation(path).parent_or_self if os.path.lexists(path) else None
    except UnscorableError:
        return None


def _resolve_entries(
    root: Path, entries: list[_DatasetEntry], subject_pattern: str | None
) -> list[_ResolvedEntry]:
    """Directories above `root` give no label, because one may be named live or spoof by coincidence.

    The exception is an otherwise unlabelled subset of a dataset: one presentation, or a directory such as
    spoof/latex that contains its presentations directly.
    """

    def resolve_below(top_directory: Path) -> list[_ResolvedEntry]:
        paths = [_split_path(entry.files, top_directory) for entry in entries]
        return [
            _ResolvedEntry(
                path, merge_metadata(*entry, {"label": path.label, "material": inferred.material}), inferred
            )
            for entry, path, inferred in zip(
                entries, paths, infer_fields(paths, subject_pattern), strict=True
            )
        ]

    root = normalize_path(root)
    resolved = resolve_below(root)
    if any(item.metadata.meta.label or item.metadata.label_error for item in resolved):
        return resolved
    parent, *other_parents = {normalize_path(entry.files.parent_or_self.path).parent for entry in entries}
    return resolved if other_parents or root in parent.parents else resolve_below(parent.parent)


def _split_path(files: PresentationFiles, top_directory: Path) -> DatasetPath:
    """Split the path at its innermost label directory, which is `top_directory` or below it."""
    parts, top_parts = normalize_path(files.parent_or_self.path).parts, top_directory.parts
    top_length = sum(parts[: depth + 1] == top_parts[: depth + 1] for depth in range(len(top_parts)))
    text = "/".join(parts[top_length:] or parts[-1:])
    innermost_depth = len(parts) - (1 if files.parent_or_self.is_directory else 2)
    for depth in range(innermost_depth, top_length - 2, -1):
        if label := find_label(parts[depth]):
            return DatasetPath(text, files.name, label, parts[top_length:depth], parts[depth + 1 : -1])
    return DatasetPath(text, files.name, None, (), parts[top_length:-1])


def _validate_subjects(
    resolved: list[_ResolvedEntry], subject_pattern: str | None, warnings: list[str]
) -> None:
    """`warnings` are appended to the error, because an unused column may contain the subjects."""
    paths = [item.path.text for item in resolved if not item.subject]
    if paths and subject_pattern is not None:
        raise DataError(
            f"the subject pattern '{subject_pattern}' finds no subject in {_format_paths(paths)}; "
            "it is searched for in each name, and then in the path within the dataset"
        )
    if paths and len(resolved) > 1:
        message = (
            f"cannot tell people apart: no subject in the path of {_format_paths(paths)}. Name presentations "
            "PERSON_NUMBER, put each person in a directory such as live/ann, add a subject column to "
            f"{MANIFEST_FILENAME}, or pass --subject-pattern ('.+' if each name is a different person)"
        )
        raise DataError(". ".join([message, *warnings]))


def _summarize_subjects(resolved: list[_ResolvedEntry]) -> str:
    first_by_subject = {normalize_name(item.subject or ""): item for item in reversed(resolved)}
    live_count, spoof_count = (
        len({normalize_name(item.subject or "") for item in resolved if item.metadata.meta.label == label})
        for label in ("live", "spoof")
    )
    sources = {"metadata" if item.metadata.meta.subject else item.inferred.source for item in resolved}
    step = -(-len(first_by_subject) // _SUBJECT_EXAMPLE_COUNT)
    examples = [
        f"{item.path.text!r} is {item.subject!r}" for item in list(first_by_subject.values())[::-step]
    ]
    summary = (
        f"Subjects: {len(first_by_subject):,} ({live_count:,} live, {spoof_count:,} spoof) in "
        f"{len(resolved):,} presentations, from {' and '.join(sorted(sources))}: {', '.join(examples)}."
    )
    is_inferred = bool(sources & {"names", "directories"})
    return f"{summary} If that is wrong, pass --subject-pattern." if is_inferred else summary


def _describe_skipped_files(
    scan: DatasetScan, entries: list[_DatasetEntry], orphan_rows: list[Row]
) -> Iterator[str]:
    if orphan_rows:
        missing_paths = _format_paths([row.cells["path"] for row in orphan_rows])
        yield f"{orphan_rows[0].path} lists presentations that do not exist: {missing_paths}"
    used_paths = {normalize_path(entry.files.path) for entry in entries}  # a manifest can list any file
    paths_by_cause = defaultdict(
        list, {"in a presentation directory, but not a view": scan.unrecognized_files}
    )
    for path in sorted(scan.other_entries):
        if path.name.startswith("."):
            paths_by_cause["hidden"].append(path)
        elif normalize_path(path) not in used_paths:
            paths_by_cause[f"suffix {path.suffix.lower()!r} is not a supported image or video"].append(path)
    for cause, paths in paths_by_cause.items():
        if paths:
            names = _format_paths([repr(str(path.relative_to(scan.root))) for path in paths])
            yield f"Skipped {len(paths):,} {'file' if len(paths) == 1 else 'files'} ({cause}): {names}"


def _reject_renamed_files(entries: list[_DatasetEntry], orphan_rows: list[Row]) -> None:
    """An orphan row plus an unlisted file suggests a rename, which would lose the manifest's label."""
    unlisted_paths = [entry.files.path for entry in entries if not any(entry.manifest_rows)]
    if orphan_rows and unlisted_paths:
        raise orphan_rows[0].create_error(
            f"there is no presentation at {orphan_rows[0].cells['path']}, and no row for "
            f"{_format_paths(unlisted_paths)}; paths are relative to the manifest's directory"
        )


def _validate_labels(entries: list[_DatasetEntry], metadata_list: list[MergedMetadata]) -> None:
    unlabelled_paths = []
    for entry, metadata in zip(entries, metadata_list, strict=True):
        if metadata.label_error:
            raise metadata.label_error
        if metadata.meta.label is None:
            if metadata.load_error:
                raise DataError(f"no label for {entry.files.path}: {metadata.load_error}")
            unlabelled_paths.append(entry.files.path)
    if unlabelled_paths:
        raise DataError(
            f"no label for {_format_paths(unlabelled_paths)}; put presentations under directories named live "
            f"and spoof, or list them in a {MANIFEST_FILENAME} with the columns path and label"
        )


def _format_paths(paths: Sequence[Path | str]) -> str:
    text, omitted_count = ", ".join(map(str, paths[:_MAX_LISTED_PATHS])), len(paths) - _MAX_LISTED_PATHS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
