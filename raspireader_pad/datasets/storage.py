"""Load and save one presentation: its views, press clip and metadata."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import msgspec
from msgspec.structs import replace

from raspireader_pad.datasets.clips import encode_clip, read_clip
from raspireader_pad.datasets.files import create_unreadable_error
from raspireader_pad.datasets.frame_codec import FRAME_SUFFIX, encode_frame
from raspireader_pad.datasets.images import is_multipage_tiff, read_image, read_image_header
from raspireader_pad.datasets.layout import META_FILENAME, PresentationFiles, locate_presentation
from raspireader_pad.datasets.manifest import ManifestIndex, parse_manifest_fields, parse_manifest_label
from raspireader_pad.datasets.metadata import MetaFields, normalize_material, parse_label, read_meta_file
from raspireader_pad.datasets.tables import Row
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.filesystem import stage_directory, write_atomically
from raspireader_pad.presentation import Image, Label, Meta, Presentation
from raspireader_pad.profile import PLATEN_PPI, View, is_same_resolution, reference_profile
from raspireader_pad.verdict import Reason

_MIN_COMPACT_PIXELS = 500_000  # a smaller view gains little, so it stays viewable
_get_reference_profile = cache(reference_profile)


@dataclass(frozen=True)
class MergedMetadata:
    """`load_error` prevents loading. `label_error` is raised only by callers that require labels."""

    meta: Meta
    load_error: UnscorableError | None
    label_error: DataError | None


def load_presentation(path: str | os.PathLike[str]) -> Presentation:
    """Decode a presentation directory, an image or a clip.

    Raises UnscorableError, which names the file and the cause.
    """
    files = locate_presentation(Path(path))
    try:
        metadata = merge_metadata(files, ManifestIndex().find_rows(files), {})
    except DataError as error:
        raise UnscorableError(Reason.UNREADABLE_INPUT, str(error)) from None
    if metadata.load_error:
        raise metadata.load_error
    return decode_presentation(files, metadata.meta)


def save_presentation(presentation: Presentation, directory: Path, *, compact: bool = False) -> None:
    """Write `directory` atomically and losslessly. It must be new or empty.

    Views are PNG, except that `compact` selects the `.frame` format for large ones.
    Unless the presentation is simulated, only the owner can read the files.
    """
    directory_mode, file_mode = (0o777, 0o666) if presentation.meta.simulated else (0o700, 0o600)
    with stage_directory(directory, mode=directory_mode) as staging_directory:
        for view, image in presentation.views.items():
            if compact and image.shape[0] * image.shape[1] >= _MIN_COMPACT_PIXELS:
                file_name, content = f"{view}{FRAME_SUFFIX}", encode_frame(image)
            else:
                file_name, content = f"{view}.png", encode_stored_png(image)
            write_atomically(staging_directory / file_name, content, mode=file_mode)
        if clip := presentation.press:
            write_atomically(staging_directory / "press.tif", encode_clip(clip), mode=file_mode)
        times_ms = tuple(map(float, clip.times_ms)) if clip and clip.times_ms else None
        meta_json = msgspec.json.format(
            msgspec.json.encode(replace(presentation.meta, frame_times_ms=times_ms))
        )
        write_atomically(staging_directory / META_FILENAME, meta_json + b"\n", mode=file_mode)


def encode_stored_png(image: Image) -> bytes:
    # OpenCV's default PNG settings are its fastest; any explicit compression level is slower.
    success, png = cv2.imencode(".png", image)
    if not success:
        raise DataError(f"an image of shape {image.shape} cannot be encoded as PNG")
    return png.tobytes()


def decode_presentation(files: PresentationFiles, meta: Meta, *, include_press: bool = True) -> Presentation:
    views, clips = classify_files(files)
    clips = clips if include_press else []
    if not views and not clips:
        raise UnscorableError(Reason.WRONG_INPUT, f"{files.path} is a press clip, and still views are needed")
    paths_by_role = {f"{view} view": paths for view, paths in views.items()} | {"press clip": clips}
    for role, paths in paths_by_role.items():
        if len(paths) > 1:
            names = " and ".join(path.name for path in paths)
            raise create_unreadable_error(files.path, f"has more than one {role}: {names}; keep one")
    return Presentation(
        {view: read_image(paths[0]) for view, paths in sorted(views.items())},
        replace(meta, frame_times_ms=None),
        read_clip(clips[0], meta.frame_times_ms) if clips else None,
        # A camera's resolution tag does not describe the scale at the platen.
        read_image_header(views["processed"][0]).ppi if views.keys() == {"processed"} else None,
    )


def classify_files(files: PresentationFiles) -> tuple[dict[View, list[Path]], list[Path]]:
    """Return the view files and the clip files. A standalone TIFF may be either, so its header is read."""
    if files.views == {"processed": [files.path]} and not files.parent and is_multipage_tiff(files.path):
        return {}, [files.path]
    return files.views, files.clips


def merge_metadata(
    files: PresentationFiles, manifest_rows: list[list[Row]], path_fields: MetaFields
) -> MergedMetadata:
    """Merge the sources in increasing precedence: `path_fields`, `meta.json`, then each manifest."""
    load_error = label_error = None
    try:
        meta_file_fields = _read_meta_fields(files)
    except UnscorableError as error:
        meta_file_fields, load_error = {}, error
    sources = [path_fields, meta_file_fields, *map(parse_manifest_fields, manifest_rows)]
    fields = {name: value for source in sources for name, value in source.items()}
    fields["simulated"] = any(source.get("simulated") for source in sources)
    try:
        fields["label"] = _resolve_label(files, fields.get("label"), manifest_rows)
    except DataError as error:
        fields["label"], label_error = None, error
    fields["material"] = normalize_material(fields["label"], fields.get("material"))
    meta = Meta(**_apply_implied_geometry(files, fields))
    if meta.profile and meta.ppi and not is_same_resolution(meta.ppi, meta.profile.ppi):
        load_error = load_error or create_unreadable_error(
            files.path,
            f"has ppi {meta.ppi:g}, but its reader's profile has ppi {meta.profile.ppi:g}; "
            "correct or remove the ppi",
        )
    return MergedMetadata(meta, load_error, label_error)


def _read_meta_fields(files: PresentationFiles) -> MetaFields:
    if len(files.meta_files) > 1:
        names = " and ".join(path.name for path in files.meta_files)
        raise create_unreadable_error(files.path, f"has more than one {META_FILENAME}: {names}; keep one")
    return read_meta_file(files.meta_files[0]) if files.meta_files else {}


def _resolve_label(
    files: PresentationFiles, fallback_label: str | None, manifest_rows: list[list[Row]]
) -> Label | None:
    """Return the label of the innermost manifest that has one, or else parse `fallback_label`."""
    for rows in reversed(manifest_rows):
        if label := parse_manifest_label(rows):
            return label
    try:
        return parse_label(fallback_label) if fallback_label else None
    except ValueError as error:
        raise DataError(f"{files.meta_files[0]}: {error}") from None


def _apply_implied_geometry(files: PresentationFiles, fields: MetaFields) -> MetaFields:
    """Set the ppi and profile that follow from the file layout."""
    if files.views.keys() == {"processed"}:
        # A reader's ppi and profile describe its cameras, but its processed view is already rectified.
        has_camera_views = len(files.parent_or_self.views) > 1
        if has_camera_views or files.from_original_software:
            return fields | {"ppi": float(PLATEN_PPI), "profile": None}
    elif files.from_original_software:
        profile = fields.get("profile") or _get_reference_profile()
        return {"ppi": profile.ppi, "profile": profile} | fields
    return fields
