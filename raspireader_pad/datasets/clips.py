"""Read a press clip from a video, a multi-page TIFF or numbered frames, and encode one losslessly."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from raspireader_pad.datasets.files import create_unreadable_error, translate_os_errors, validate_file
from raspireader_pad.datasets.frame_order import sort_frame_files
from raspireader_pad.datasets.images import (
    ImageHeader,
    read_frames,
    read_pages,
    validate_clip_size,
    validate_image_size,
)
from raspireader_pad.datasets.layout import is_video, list_directory
from raspireader_pad.errors import DataError
from raspireader_pad.presentation import Clip, Image

MAX_CLIP_BYTES = 2**30
# These have no timestamps, so FFmpeg assumes a frame rate.
_RAW_STREAM_SUFFIXES = {".264", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"}

# Silence FFmpeg, so that a corrupt video is reported once, by read_clip.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")


def read_clip(path: Path, times_ms: Sequence[float] | None = None) -> Clip:
    """`times_ms`, from `meta.json`, overrides a video's timestamps."""
    video_times_ms: list[float] = []
    if path.is_dir():
        frames = _read_numbered_frames(path)
    else:
        validate_file(path, MAX_CLIP_BYTES)
        frames = _read_video_frames(path, video_times_ms) if is_video(path) else read_pages(path)
    volume = _stack_frames(path, frames)
    if times_ms is None:
        is_raw_stream = path.suffix.lower() in _RAW_STREAM_SUFFIXES
        has_timestamps = video_times_ms and _is_strictly_increasing(video_times_ms) and not is_raw_stream
        return Clip(volume, tuple(video_times_ms) if has_timestamps else None)
    if len(times_ms) != len(volume):
        raise create_unreadable_error(
            path, f"has {len(volume)} frames, but frame_times_ms in meta.json has {len(times_ms)} values"
        )
    if not _is_strictly_increasing(times_ms):
        raise create_unreadable_error(
            path, "has frame_times_ms in meta.json that are not strictly increasing"
        )
    return Clip(volume, tuple(times_ms))


def read_video_header(path: Path) -> ImageHeader:
    validate_file(path, MAX_CLIP_BYTES)
    with _open_video(path) as video:
        return ImageHeader(*_get_frame_size(video), path.suffix[1:].upper(), "8-bit video")


def encode_clip(clip: Clip) -> bytes:
    """Encode the frames as a multi-page TIFF."""
    options = [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_ADOBE_DEFLATE]
    success, content = cv2.imencodemulti(".tiff", list(clip.frames), options)
    if not success:
        raise DataError(f"the press clip of shape {clip.frames.shape} cannot be encoded as TIFF")
    return content.tobytes()


def _stack_frames(path: Path, frames: Iterator[Image]) -> Image:
    # The frame count is unknown in advance, and a growing buffer avoids the second copy of np.stack.
    buffer, shape, frame_count = bytearray(), (0, 0), 0
    for frame_count, frame in enumerate(frames, 1):
        if frame_count > 1 and frame.shape[:2] != shape:
            sizes = (
                f"frame {frame_count} is {frame.shape[1]}×{frame.shape[0]}, expected {shape[1]}×{shape[0]}"
            )
            raise create_unreadable_error(path, f"has frames of different sizes: {sizes}")
        shape = (frame.shape[0], frame.shape[1])
        validate_clip_size(path, frame_count, frame_count * math.prod(shape))
        buffer += (frame if frame.ndim == 2 else cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)).tobytes()
    if not frame_count:
        raise create_unreadable_error(path, "is corrupt, or contains no decodable frame")
    return np.frombuffer(buffer, np.uint8).reshape(frame_count, *shape)


def _read_numbered_frames(directory: Path) -> Iterator[Image]:
    files = list_directory(directory).media_files
    validate_clip_size(directory, len(files), 0)
    return read_frames(sort_frame_files(directory, files))


@contextmanager
def _open_video(path: Path) -> Iterator[cv2.VideoCapture]:
    # Opened by file descriptor, as FFmpeg treats a name with a colon as a URL and one with % as a pattern.
    with translate_os_errors(path), path.open("rb") as file:
        video = cv2.VideoCapture(f"/dev/fd/{file.fileno()}", cv2.CAP_FFMPEG)
        try:
            yield video
        finally:
            video.release()


def _get_frame_size(video: cv2.VideoCapture) -> tuple[int, int]:
    return int(video.get(cv2.CAP_PROP_FRAME_WIDTH)), int(video.get(cv2.CAP_PROP_FRAME_HEIGHT))


def _read_video_frames(path: Path, times_ms: list[float]) -> Iterator[Image]:
    """Yield each frame, and append its timestamp to `times_ms`."""
    with _open_video(path) as video:
        validate_image_size(path, *_get_frame_size(video))
        declared_count, frame_rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
        while (result := video.read())[0]:
            times_ms.append(video.get(cv2.CAP_PROP_POS_MSEC))
            yield np.asarray(result[1], np.uint8)
    if times_ms and frame_rate > 0:
        # Some containers declare only a duration, so dropped frames must not count as truncation.
        spanned_count = max(len(times_ms), times_ms[-1] / 1000 * frame_rate + 1)
        if spanned_count < 0.95 * declared_count - 1:
            raise create_unreadable_error(
                path, f"is truncated: {len(times_ms)} of its {declared_count:.0f} frames can be decoded"
            )


def _is_strictly_increasing(values: Sequence[float]) -> bool:
    return all(map(math.isfinite, values)) and all(
        previous < current for previous, current in pairwise(values)
    )
