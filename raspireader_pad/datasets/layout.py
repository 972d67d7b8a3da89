"""Group the files of a directory tree into presentations, by file name alone."""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from raspireader_pad.datasets.files import create_unreadable_error, find_case_variant, translate_os_errors
from raspireader_pad.datasets.formats import get_image_suffixes
from raspireader_pad.datasets.frame_order import are_frame_names
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.profile import View

MANIFEST_FILENAME = "manifest.csv"
META_FILENAME = "meta.json"
MAX_DIRECTORY_DEPTH = 32

_VIDEO_SUFFIXES = {
    ".264", ".3gp", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv",
    ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv", ".y4m",
}  # fmt: skip
_SIDECAR_SUFFIXES = {".csv", ".json", ".log", ".md", ".pts", ".toml", ".txt", ".xml", ".yaml", ".yml"}
# What operating systems, version control and this package write into directories.
_IGNORED_NAME_PATTERN = re.compile(
    r"__macosx|\$recycle\.bin|system volume information|@eadir|lost\+found|(eh)?thumbs\.db|desktop\.ini"
    r"|.*:zone\.identifier|(collection|kept-exports)\.json|\.(ds_store|directory|localized|fseventsd|temporaryitems)"
    r"|\.(_|git|trash|spotlight-|appledouble|partial-|~lock\.).*|icon\r"
)
# The file stems that the original RaspiReader software writes.
_VIEW_BY_ORIGINAL_STEM: dict[str, View] = {"color": "direct", "matching": "processed"}
_VIEW_BY_STEM: dict[str, View] = {
    "direct": "direct",
    "ftir": "ftir",
    "processed": "processed",
    **_VIEW_BY_ORIGINAL_STEM,
}


@dataclass(frozen=True)
class PresentationFiles:
    """The files of one presentation. More than one file per role is reported when it is loaded."""

    path: Path
    name: str
    views: dict[View, list[Path]]
    meta_files: list[Path]
    clips: list[Path] = field(default_factory=list)
    is_directory: bool = False
    from_original_software: bool = False
    parent: "PresentationFiles | None" = None  # set if `path` is one view or the clip of a directory

    @property
    def parent_or_self(self) -> "PresentationFiles":
        return self.parent or self


@dataclass
class DirectoryListing:
    """The relevant entries of one directory, sorted by name."""

    path: Path
    media_files: list[Path] = field(default_factory=list)
    subdirectories: list[Path] = field(default_factory=list)
    meta_files: list[Path] = field(default_factory=list)
    manifest_files: list[Path] = field(default_factory=list)
    other_entries: list[Path] = field(default_factory=list)  # hidden, or of an unknown type


@dataclass
class DatasetScan:
    """The result of scanning the tree under `root`."""

    root: Path
    presentations: list[PresentationFiles] = field(default_factory=list)
    manifest_files: list[Path] = field(default_factory=list)
    unrecognized_files: list[Path] = field(default_factory=list)  # media in a presentation directory
    other_entries: list[Path] = field(default_factory=list)


def scan_tree(root: Path) -> DatasetScan:
    """Visit each directory once. Symbolic links come last, so that none hides a path that gives a label."""
    scan = DatasetScan(root)
    real_root = root.resolve()
    visited = {str(directory) for directory in real_root.parents}
    pending = deque([(root, str(real_root), 0)])
    while pending:
        directory, real_path, depth = pending.popleft()
        if real_path in visited:
            continue
        visited.add(real_path)
        if depth > MAX_DIRECTORY_DEPTH:
            raise DataError(f"{directory} is at directory depth {depth}; the limit is {MAX_DIRECTORY_DEPTH}")
        for child in _scan_directory(directory, scan):
            if os.path.islink(child):  # noqa: PTH114 (Path.is_symlink raises without search permission)
                pending.append((child, os.path.realpath(child), depth + 1))
            else:
                pending.appendleft((child, f"{real_path}/{child.name}", depth + 1))
    return scan


def locate_presentation(path: Path) -> PresentationFiles:
    """Return the files of the single presentation at `path`."""
    if _is_directory(path):
        files = _match_presentation_directory(list_directory(path))
        if files is None:
            raise create_unreadable_error(
                path, "is not one presentation: it has no direct, ftir or processed image, and no clip"
            )
        return files
    if _is_clip_file(path) and (parent := _match_presentation_directory(list_directory(path.parent))):
        return replace(parent, path=path, views={}, clips=[path], is_directory=False, parent=parent)
    view = _get_view(path)
    parent = _match_presentation_directory(list_directory(path.parent)) if view else None
    if view and parent and (len(parent.views) > 1 or parent.meta_files):
        return replace(parent, path=path, views={view: [path]}, clips=[], is_directory=False, parent=parent)
    meta_file = find_case_variant(path.parent, META_FILENAME)
    return _wrap_standalone_file(path, [meta_file] if meta_file else [])


def list_directory(path: Path) -> DirectoryListing:
    listing = DirectoryListing(path)
    with translate_os_errors(path):
        entries = sorted(path.iterdir(), key=str)
    for entry in entries:
        name = entry.name.lower()
        if _IGNORED_NAME_PATTERN.fullmatch(name):
            continue
        if name.startswith("."):
            listing.other_entries.append(entry)
        elif name == META_FILENAME:
            listing.meta_files.append(entry)
        elif name == MANIFEST_FILENAME:
            listing.manifest_files.append(entry)
        elif _is_directory(entry):
            listing.subdirectories.append(entry)
        elif entry.suffix.lower() in get_image_suffixes() or is_video(entry):
            listing.media_files.append(entry)
        else:
            listing.other_entries.append(entry)
    return listing


def normalize_path(path: Path) -> Path:
    """Make `path` absolute and remove `..`. Links stay unresolved, because their names can give labels."""
    path = path.absolute()
    return Path(os.path.normpath(path)) if ".." in path.parts else path


def is_video(file: Path) -> bool:
    return file.suffix.lower() in _VIDEO_SUFFIXES


def _scan_directory(directory: Path, scan: DatasetScan) -> list[Path]:
    """Add the directory's presentations to `scan`, and return the subdirectories still to be scanned."""
    try:
        listing = list_directory(directory)
        files = _match_presentation_directory(listing)
    except UnscorableError:  # it is counted as a presentation, and loading it reports the error
        scan.presentations.append(PresentationFiles(directory, directory.name, {}, [], is_directory=True))
        return []
    scan.manifest_files += listing.manifest_files
    scan.other_entries += [entry for entry in listing.other_entries if not files or entry not in files.clips]
    if files is None:
        scan.presentations += [
            _wrap_standalone_file(file, listing.meta_files) for file in listing.media_files
        ]
        return listing.subdirectories
    scan.presentations.append(files)
    if files.views:
        scan.unrecognized_files += _find_unrecognized_files(listing)
    for child in filter(_is_named_press, listing.subdirectories):
        with suppress(UnscorableError):  # loading the clip reports it
            frame_listing = list_directory(child)
            scan.other_entries += [*frame_listing.other_entries, *frame_listing.subdirectories]
    return [child for child in listing.subdirectories if not _is_named_press(child)]


def _wrap_standalone_file(path: Path, meta_files: list[Path]) -> PresentationFiles:
    """A video is a press clip, and an image is a processed view."""
    if is_video(path):
        return PresentationFiles(path, path.stem, {}, meta_files, [path])
    return PresentationFiles(path, path.stem, {"processed": [path]}, meta_files)


def _match_presentation_directory(listing: DirectoryListing) -> PresentationFiles | None:
    """Return the directory as one presentation, or None if it is only a container of presentations."""
    views: dict[View, list[Path]] = {}
    for file in listing.media_files:
        if view := _get_view(file):
            views.setdefault(view, []).append(file)
    stems = {file.stem.lower() for files in views.values() for file in files}
    # In a directory of unrelated images, one may be named color or processed by coincidence.
    all_recognized = not _find_unrecognized_files(listing)
    # Next to views, a directory named press is their clip. Elsewhere it may be a dataset.
    is_clip_directory = _is_named_press if views else _is_frame_directory
    clips = [*filter(_is_clip_file, listing.media_files), *filter(is_clip_directory, listing.subdirectories)]
    # A clip of an unknown type gets a fault, because the stills alone could get a different verdict.
    clips = clips or [
        file
        for file in listing.other_entries
        if _is_clip_file(file) and file.suffix.lower() not in _SIDECAR_SUFFIXES
    ]
    name = normalize_path(listing.path).name
    files = PresentationFiles(listing.path, name, {}, listing.meta_files, clips, is_directory=True)
    if stems & {"direct", "ftir"} or len(views) > 1 or (views and all_recognized):
        return replace(files, views=views, from_original_software=bool(stems & _VIEW_BY_ORIGINAL_STEM.keys()))
    if _is_frame_listing(listing):
        return replace(files, clips=[listing.path])
    if clips and all_recognized and all(child in clips for child in listing.subdirectories):
        return files
    return None


def _find_unrecognized_files(listing: DirectoryListing) -> list[Path]:
    """Return the images and videos that are named neither as a view nor as a press clip."""
    return [file for file in listing.media_files if file.stem.lower() not in (*_VIEW_BY_STEM, "press")]


def _is_named_press(directory: Path) -> bool:
    return directory.name.lower() == "press"


def _is_clip_file(file: Path) -> bool:
    return file.stem.lower() == "press"


def _is_frame_listing(listing: DirectoryListing) -> bool:
    """Whether this is a directory named press that contains only numbered images."""
    return (
        _is_named_press(normalize_path(listing.path))
        and not listing.subdirectories
        and bool(listing.media_files)
        and not any(map(is_video, listing.media_files))
        and are_frame_names([file.stem for file in listing.media_files])
    )


def _is_frame_directory(directory: Path) -> bool:
    return _is_named_press(directory) and _is_frame_listing(list_directory(directory))


def _get_view(file: Path) -> View | None:
    return _VIEW_BY_STEM.get(file.stem.lower()) if file.suffix.lower() in get_image_suffixes() else None


def _is_directory(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises without search permission)
