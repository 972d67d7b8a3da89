"""Copy captures off the reader, to a directory or a tar stream."""

import io
import tarfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct, field

from raspireader_pad.datasets.frame_codec import FRAME_SUFFIX
from raspireader_pad.datasets.images import read_image
from raspireader_pad.datasets.storage import encode_stored_png
from raspireader_pad.errors import DataError
from raspireader_pad.filesystem import require_empty_directory, stage_directory, write_atomically


class ExportRecord(Struct):
    destination: str = field(name="where")
    export_date: date = field(name="day")
    people: list[str]  # pseudonyms, or the names of kept captures


def export_files(
    root: Path, directories: list[Path], destination: Path | BinaryIO, people: list[str], *, as_png: bool
) -> ExportRecord:
    """Copy the files under `directories`, keeping their paths relative to `root`."""
    files = _read_files(root, directories, as_png=as_png)
    if not isinstance(destination, Path):
        with tarfile.open(fileobj=destination, mode="w|") as archive:
            archive.add(root.resolve(), root.resolve().name, recursive=False)
            for relative_path, content in files:
                member = tarfile.TarInfo(str(root.resolve().name / relative_path))
                member.size, member.mode, member.mtime = len(content), 0o600, int(root.stat().st_mtime)
                archive.addfile(member, io.BytesIO(content))
        return ExportRecord("a tar stream", date.today(), people)
    require_empty_directory(destination)
    if destination.resolve().is_relative_to(root.resolve()):
        raise DataError(
            f"destination {destination} is inside the collection {root}; choose a directory outside it"
        )
    with stage_directory(destination, mode=0o700) as staging_directory:
        # Copy content only: the file system of a USB drive may not support permissions.
        for relative_path, content in files:
            write_atomically(staging_directory / relative_path, content, mode=0o600)
    return ExportRecord(str(destination.resolve()), date.today(), people)


def _read_files(root: Path, directories: list[Path], *, as_png: bool) -> Iterator[tuple[Path, bytes]]:
    for directory in directories:
        # A link is not followed: the daemon can write to its captures, and root exports them.
        for path in sorted(path for path in directory.rglob("*") if path.is_file() and not path.is_symlink()):
            if as_png and path.suffix == FRAME_SUFFIX:
                yield path.relative_to(root).with_suffix(".png"), encode_stored_png(read_image(path))
            else:
                yield path.relative_to(root), path.read_bytes()
