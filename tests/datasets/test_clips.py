import json

import cv2
import numpy as np
import pytest
from PIL import Image

from raspireader_pad import load_presentation
from raspireader_pad.datasets import images
from raspireader_pad.datasets.deduplication import compute_content_digest
from raspireader_pad.datasets.finding import find_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import UnscorableError
from raspireader_pad.presentation import Clip, Meta, Presentation
from raspireader_pad.verdict import Reason

FRAMES = np.random.default_rng(0).integers(0, 256, (12, 32, 48), np.uint8)


def write_clip(path, frames=FRAMES, codec="FFV1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.suffix:
        path.mkdir()
        for number, frame in enumerate(frames, 1):
            Image.fromarray(frame).save(path / f"frame{number}.png")
    elif path.suffix.lower() == ".tif":
        first_page, *other_pages = map(Image.fromarray, frames)
        first_page.save(path, save_all=True, append_images=other_pages)
    else:
        temporary_path = path.with_name(f"temporary{path.suffix}")
        video = cv2.VideoWriter(
            str(temporary_path), cv2.VideoWriter.fourcc(*codec), 25, frames.shape[:0:-1], False
        )
        for frame in frames:
            video.write(frame)
        video.release()
        temporary_path.rename(path)
    return path


@pytest.mark.parametrize("name", ["a.tif", "a.avi", "é:%03d.mkv", "a/press", "a/Press.TIF", "a/press.avi"])
def test_every_format_loads_the_same_clip(tmp_path, name):
    path = write_clip(tmp_path / name)
    (sample,) = find_samples(tmp_path)
    for loaded in (sample.load(), load_presentation(path), load_presentation(sample.path)):
        assert not loaded.views
        assert np.array_equal(loaded.press.frames, FRAMES)
        assert compute_content_digest(loaded) == compute_content_digest(Presentation({}, press=Clip(FRAMES)))
        has_timestamps = path.suffix in (".avi", ".mkv")
        assert loaded.press.times_ms == (pytest.approx(tuple(range(0, 480, 40))) if has_timestamps else None)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mp4v"), ("a.avi", "MJPG")])
def test_lossy_videos_load(tmp_path, name, codec):
    blurred_frames = np.array([cv2.GaussianBlur(frame, (0, 0), 3) for frame in FRAMES])
    loaded_frames = load_presentation(write_clip(tmp_path / name, blurred_frames, codec)).press.frames
    assert np.abs(loaded_frames.astype(int) - blurred_frames).mean() < 6


@pytest.mark.parametrize("times_ms", [None, tuple(np.cumsum(np.linspace(31.1, 70, 12)))])
@pytest.mark.parametrize("views", [{}, {"ftir": FRAMES[0]}, {"processed": FRAMES[0]}])
def test_saved_clip_is_lossless_and_owner_only(tmp_path, views, times_ms):
    save_presentation(Presentation(views, Meta(label="live"), Clip(FRAMES, times_ms)), tmp_path / "a")
    loaded = load_presentation(tmp_path / "a")
    assert np.array_equal(loaded.press.frames, FRAMES)
    assert (loaded.press.times_ms, loaded.meta, loaded.views.keys()) == (
        times_ms,
        Meta(label="live"),
        views.keys(),
    )
    assert (tmp_path / "a/press.tif").stat().st_mode & 0o077 == 0
    assert load_presentation(tmp_path / "a/press.tif").press.times_ms == times_ms


def test_sixteen_bit_pages_use_a_common_scale(tmp_path):
    darkening_frames = FRAMES // np.arange(1, 13, dtype=np.uint8)[:, None, None]
    assert np.array_equal(
        load_presentation(
            write_clip(tmp_path / "a.tif", darkening_frames.astype(np.uint16) * 16 + 3)
        ).press.frames,
        darkening_frames,
    )


@pytest.mark.parametrize("name", ["a.tif", "a.avi", "a.mkv"])
@pytest.mark.parametrize("kept_fraction", [0.002, 0.6])
def test_truncated_clip_is_rejected(tmp_path, name, kept_fraction):
    path = write_clip(tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(UnscorableError) as exc_info:
        load_presentation(path)
    assert exc_info.value.reason is Reason.UNREADABLE_INPUT


@pytest.mark.parametrize("name", ["a.tif", "a.avi", "press"])
@pytest.mark.parametrize(
    ("limit_name", "value"), [("MAX_CLIP_FRAMES", 11), ("MAX_CLIP_PIXELS", FRAMES.size - 1)]
)
def test_oversized_clip_is_rejected(tmp_path, monkeypatch, name, limit_name, value):
    monkeypatch.setattr(images, limit_name, value)
    with pytest.raises(UnscorableError) as exc_info:
        load_presentation(write_clip(tmp_path / name))
    assert exc_info.value.reason is Reason.OVERSIZED_INPUT


@pytest.mark.parametrize(
    ("times_ms", "message"),
    [([0, 1], "frame_times_ms in meta.json has 2 values"), ([5] * 12, "not strictly increasing")],
)
def test_invalid_frame_times_are_rejected(tmp_path, times_ms, message):
    write_clip(tmp_path / "press.tif")
    (tmp_path / "meta.json").write_text(json.dumps({"frame_times_ms": times_ms}))
    with pytest.raises(UnscorableError, match=message):
        load_presentation(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("frame01.png", "two frames with the number 1"), ("frame13.png", "different sizes")]
)
def test_inconsistent_frame_files_are_rejected(tmp_path, name, message):
    Image.fromarray(FRAMES[0, 1:]).save(write_clip(tmp_path / "press") / name)
    with pytest.raises(UnscorableError, match=message):
        load_presentation(tmp_path)


def test_frame_names_in_a_presentation_directory_need_only_end_in_a_number(tmp_path):
    for file in list(write_clip(tmp_path / "press").iterdir()):
        file.rename(file.with_name(f"cam1_{file.name}"))
    Image.fromarray(FRAMES[0]).save(tmp_path / "ftir.png")
    assert np.array_equal(load_presentation(tmp_path).press.frames, FRAMES)


def write_frames(directory, stems, frames):
    directory.mkdir()
    for stem, frame in zip(stems, frames, strict=False):
        cv2.imwrite(str(directory / f"{stem}.png"), frame)


@pytest.mark.parametrize(
    "stems",
    [
        ["120431_700", "120431_900", "120432_100", "120432_700"],
        ["20270107_120459_950", "20270107_120500_50", "20270107_120500_150", "20270107_120500_250"],
        ["2027-01-07T12-04-31.7", "2027-01-07T12-04-31.85", "2027-01-07T12-04-32", "2027-01-07T12-04-32.1"],
        ["1799280000.125", "1799280000.25", "1799280000.5", "1799280001.0"],
        ["235959_800", "235959_900", "000000_000", "000000_100"],
        ["f8", "f10", "f12", "f100"],
    ],
    ids=lambda stems: stems[0],
)
def test_frames_are_sorted_by_every_number_in_their_names(tmp_path, stems):
    write_frames(tmp_path / "press", stems, FRAMES)
    [sample] = find_samples(tmp_path)
    assert np.array_equal(sample.load().press.frames, FRAMES[:4])


@pytest.mark.parametrize("stems", [["cam0_1", "cam0_2", "cam1_1", "cam1_2"], ["left_1", "left_2", "right_1"]])
def test_frames_of_two_cameras_are_rejected(tmp_path, stems):
    write_frames(tmp_path / "press", stems, FRAMES)
    Image.fromarray(FRAMES[0]).save(tmp_path / "ftir.png")
    with pytest.raises(UnscorableError, match="more than one sequence"):
        load_presentation(tmp_path)


@pytest.mark.parametrize("name", ["press", "press.tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_sixteen_bit_frames_use_a_common_scale(tmp_path, name, channel_count):
    expected = FRAMES // np.arange(1, 13, dtype=np.uint8)[:, None, None]
    frames = [np.dstack([frame.astype(np.uint16) * 4 + 1] * channel_count) for frame in expected]
    if name == "press":
        write_frames(tmp_path / name, range(12), frames)
    else:
        cv2.imwritemulti(str(tmp_path / name), frames)
    assert np.array_equal(load_presentation(tmp_path).press.frames, expected)


def test_transport_stream_is_a_clip(tmp_path):
    write_clip(tmp_path / "press.ts", codec="mp4v")
    assert load_presentation(tmp_path).press.frames.shape == FRAMES.shape
