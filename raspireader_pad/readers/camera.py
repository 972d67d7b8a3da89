"""Camera access through picamera2, with fixed controls and validation of every frame."""

import logging
import math
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np

from raspireader_pad.errors import ConfigError, UnscorableError
from raspireader_pad.presentation import Image
from raspireader_pad.profile import CameraSettings, Profile, Size, View
from raspireader_pad.readers.controls import ControlLimits, FixedControls, build_processing_controls
from raspireader_pad.readers.device import DeviceError, close_device, open_device
from raspireader_pad.readers.device import list_camera_ids as list_camera_ids
from raspireader_pad.readers.device import require_picamera2 as require_picamera2
from raspireader_pad.readers.gpio import Multiplexer
from raspireader_pad.verdict import Reason

log = logging.getLogger(__name__)

AbortCheck = Callable[[], None]  # raises `UnscorableError` to abort a wait

FRAME_TIMEOUT_S = 2.0  # a camera with no valid frame for this long has failed
_STALL_THRESHOLD_S = 0.5  # a request that expires after this long without a frame is a camera fault
_POLL_INTERVAL_S = 0.1
_BUFFER_COUNT = 4  # one in use, one pending, and two for the driver, which drops frames with fewer
_LORES_PPI = 300  # just enough to resolve ridges

_SAMPLED_ROW_COUNT = 12
_MAX_CHECKSUM_COUNT = 4096  # over two minutes of frames
_MIN_NOISE_STD = 20  # grey levels
_MIN_NEIGHBOUR_CORRELATION = 0.15  # about 0.7 for ridges at 500 ppi, and 0 for noise


class Frame:
    """A driver buffer, valid until the next `Camera.read_frame` call (for FTIR, the second next)."""

    def __init__(self, request: Any, exposure_start: float, size: Size) -> None:
        self._request = request
        self.exposure_start = exposure_start  # a `time.monotonic` value
        self.size = size

    @contextmanager
    def map_pixels(self, stream: str = "main") -> Iterator[Image]:
        """Map the buffer for the block, without copying. A reference kept afterwards prevents unmapping.

        The `main` stream is BGR, and `lores` is luminance.
        """
        from picamera2 import MappedArray

        if (request := self._request) is None:
            raise RuntimeError("the frame has been released")
        width, height = self.size if stream == "main" else request.config[stream]["size"]
        request.acquire()
        try:
            with MappedArray(request, stream, write=False) as mapping:
                yield mapping.array[:height, :width]
        finally:
            request.release()

    def process_pixels[T](self, function: Callable[[Image], T], stream: str = "main") -> T:
        with self.map_pixels(stream) as pixels:
            return function(pixels)

    def copy_image(self) -> Image:
        return self.process_pixels(lambda pixels: pixels.copy())

    def release(self) -> None:
        """Return the buffer to the driver, and drop the reference to it.

        A released request still refers to all of its camera's buffers, and a traceback may keep this frame.
        """
        request, self._request = self._request, None
        request.release()


class Camera:
    """One camera, streaming from construction until `close`. Failures raise `UnscorableError`.

    Frames come from picamera2's callback. Its capture calls are not used, because one that times out stays
    queued, leaks a buffer and blocks `stop`.
    """

    def __init__(self, view: View, profile: Profile) -> None:
        self.view = view
        self._settings = settings = profile.cameras[view]
        self._frame_available = threading.Condition()
        self._pending_request: Any = None
        self._held_frames: list[Frame] = []
        self._device: Any = None
        self._last_exposure_start = -math.inf
        self._frame_rate = profile.frame_rate
        try:
            self._device = open_device(settings.id, profile.processing)
            self._start_stream(profile)
        except Exception as error:  # picamera2 and libcamera errors have no common base class
            self.close()
            if isinstance(error, UnscorableError | ConfigError):
                raise
            raise self._create_error(Reason.CAMERA_LOST, _describe_start_error(error, profile)) from error
        self._last_frame_time = time.monotonic()

    def read_frame(self, start_time: float, check_abort: AbortCheck) -> Frame:
        """Return the newest unread frame whose exposure began after `start_time`."""
        # Either of two consecutive FTIR frames may be the closer in time to a direct frame.
        retained_count = 1 if self.view == "ftir" else 0
        while len(self._held_frames) > retained_count:
            self._held_frames.pop(0).release()
        wait_start, stale_count = time.monotonic(), 0
        frame_error: str | None = None
        while (elapsed_s := time.monotonic() - wait_start) < self._frame_timeout_s:
            try:
                check_abort()
            except UnscorableError as error:
                if error.reason is Reason.TIMEOUT and elapsed_s > _STALL_THRESHOLD_S + 2 * self.period_s:
                    break
                raise
            if (received := self._take_pending_frame()) is None:
                continue
            frame, metadata = received
            exposure_start = frame.exposure_start
            now = time.monotonic()
            if not max(start_time, self._last_exposure_start) < exposure_start <= now:
                stale_count += 1
                if stale_count > _BUFFER_COUNT:  # that many frames can be in flight at the call
                    frame_error = (
                        "sends frames with stale or future timestamps"
                        f" (exposure at {exposure_start:.3f} s, monotonic clock at {now:.3f} s)"
                    )
            elif mismatch := self._controls.find_mismatch(metadata):  # new controls take a few frames
                frame_error = mismatch
            else:
                self._last_exposure_start = exposure_start
                self._held_frames.append(frame)
                return frame
            frame.release()
        if frame_error:
            raise self._create_error(Reason.BAD_FRAMES, frame_error)
        raise self._create_stall_error()

    def update_controls(self, settings: CameraSettings) -> None:
        """Change the exposure, gains and focus. `read_frame` returns no frame until they have applied."""
        self._controls = FixedControls(settings, self._frame_rate, self.control_limits)
        self.period_s: float = self._controls.period_us / 1e6
        with self._device.request_lock:  # otherwise a concurrent release can discard the new values
            self._device.set_controls(self._controls.values)

    def require_streaming(self) -> None:
        """Detect a stalled stream by its frame timeout, because libcamera only logs the failure."""
        if time.monotonic() - self._last_frame_time > self._frame_timeout_s:
            raise self._create_stall_error()

    def close(self) -> None:
        device, self._device = self._device, None
        if device is None:
            return
        try:
            with device.lock:  # picamera2 holds this lock while it runs the callback
                device.post_callback = None
            if self._pending_request is not None:
                self._pending_request.release()
            for frame in self._held_frames:
                frame.release()
            self._pending_request, self._held_frames = None, []
            close_device(device)
        except Exception as error:
            log.warning("the %s camera did not close cleanly: %s", self.view, error)

    @property
    def _frame_timeout_s(self) -> float:
        return FRAME_TIMEOUT_S + 2 * self.period_s

    def _start_stream(self, profile: Profile) -> None:
        import libcamera

        device, settings = self._device, self._settings
        main_size = _round_up_to_even(settings.frame_size)
        lores_size = _round_up_to_even(main_size, min(1, _LORES_PPI / profile.ppi))
        sensor_mode = {"output_size": settings.sensor_size, "bit_depth": settings.bit_depth}
        device.configure(
            device.create_preview_configuration(
                main={"size": main_size, "format": "RGB888"},  # BGR in memory
                lores={"size": lores_size, "format": "YUV420"},
                raw=None,
                sensor=sensor_mode,
                transform=libcamera.Transform(
                    hflip=settings.flip in {"horizontal", "both"}, vflip=settings.flip in {"vertical", "both"}
                ),
                buffer_count=_BUFFER_COUNT,
                queue=False,
                display=None,
            )
        )
        # picamera2 silently substitutes the nearest mode, which would invalidate the geometry.
        actual_config = device.camera_configuration()
        if actual_config["sensor"] != sensor_mode or actual_config["main"]["size"] != main_size:
            raise self._create_error(Reason.BAD_FRAMES, _describe_mode_mismatch(settings, actual_config))
        self.control_limits: ControlLimits = device.camera_controls
        self.update_controls(settings)
        device.set_controls(build_processing_controls(profile.processing))
        device.post_callback = self._receive_request
        device.start()

    def _receive_request(self, request: Any) -> None:
        """Store a completed request. Runs in picamera2's thread, which an exception would terminate."""
        request.acquire()
        with self._frame_available:
            dropped_request, self._pending_request = self._pending_request, request
            self._last_frame_time = time.monotonic()
            self._frame_available.notify()
        if dropped_request is not None:
            dropped_request.release()

    def _take_pending_frame(self) -> tuple[Frame, dict[str, Any]] | None:
        """Return the newest frame and its metadata, or None after `_POLL_INTERVAL_S` without one."""
        with self._frame_available:
            self._frame_available.wait_for(lambda: self._pending_request is not None, _POLL_INTERVAL_S)
            request, self._pending_request = self._pending_request, None
        if request is None:
            return None
        metadata = request.get_metadata()
        exposure_start = metadata.get("SensorTimestamp", 0) / 1e9 - metadata.get("ExposureTime", 0) / 1e6
        return Frame(request, exposure_start, self._settings.frame_size), metadata

    def _create_stall_error(self) -> UnscorableError:
        return self._create_error(
            Reason.CAMERA_LOST,
            f"has stopped sending frames (timeout {self._frame_timeout_s:.1f} s); check its cable",
        )

    def _create_error(self, reason: Reason, message: str) -> UnscorableError:
        return UnscorableError(reason, f"the {self.view} camera {message}")


class FrameValidator:
    """Detects blank, repeated and noise frames from one illuminated camera by sampling a few rows.

    Sensor noise makes every genuine frame unique.
    """

    def __init__(self) -> None:
        self._recent_checksums: dict[int, None] = {}  # an ordered set

    def find_error(self, frame: Image) -> str | None:
        row_step = max(1, len(frame) // _SAMPLED_ROW_COUNT)
        rows = np.ascontiguousarray(frame[row_step // 2 :: row_step, :, 1])
        min_level, max_level, _, _ = cv2.minMaxLoc(rows)
        if min_level == 255:
            return None  # saturation also clips the sensor noise
        checksum = zlib.crc32(rows.data) << 32 | zlib.adler32(rows.data)
        if checksum in self._recent_checksums:
            if min_level == max_level:
                return "sends blank frames; check its cable, the lights and the exposure"
            return "sends duplicate frames"
        self._recent_checksums[checksum] = None
        if len(self._recent_checksums) > _MAX_CHECKSUM_COUNT:
            del self._recent_checksums[next(iter(self._recent_checksums))]
        variance = float(cv2.meanStdDev(rows)[1][0, 0]) ** 2
        semivariance = cv2.norm(rows[:, 1:], rows[:, :-1], cv2.NORM_L2SQR) / (2 * rows.size)
        if variance > _MIN_NOISE_STD**2 and 1 - semivariance / variance < _MIN_NEIGHBOUR_CORRELATION:
            return f"sends noise (neighbour correlation below {_MIN_NEIGHBOUR_CORRELATION}); check its cable"
        return None


class CameraGroup:
    """A reader's cameras, each opened on first use; behind a multiplexer, one at a time. Not thread-safe."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self._open_cameras: dict[View, Camera] = {}
        self._validators = {view: FrameValidator() for view in profile.cameras}
        self._multiplexer = Multiplexer(profile.multiplexer_pins)

    def open_camera(self, view: View) -> Camera:
        """Return the camera of `view`, opening it if necessary."""
        if view not in self._open_cameras:
            if self.profile.arrangement == "multiplexer":
                self._close_cameras()  # a stopped camera still occupies the multiplexer
                self._multiplexer.select_port(self.profile.cameras[view].multiplexer_levels)
            self._open_cameras[view] = Camera(view, self.profile)
        return self._open_cameras[view]

    def read_valid_frame(self, view: View, start_time: float, check_abort: AbortCheck) -> Frame:
        """Read the next frame exposed after `start_time`, and validate its pixels. The lights must be on."""
        frame = self.open_camera(view).read_frame(start_time, check_abort)
        if message := frame.process_pixels(self._validators[view].find_error):
            raise UnscorableError(Reason.BAD_FRAMES, f"the {view} camera {message}")
        return frame

    def require_streaming(self) -> None:
        for camera in self._open_cameras.values():
            camera.require_streaming()

    def close(self) -> None:
        self._close_cameras()
        self._multiplexer.close()

    def _close_cameras(self) -> None:
        while self._open_cameras:
            self._open_cameras.popitem()[1].close()


def _round_up_to_even(size: Size, scale: float = 1) -> Size:
    """Scale `size` and round it up, because the image signal processor requires even dimensions."""
    return 2 * math.ceil(size[0] * scale / 2), 2 * math.ceil(size[1] * scale / 2)


def _describe_start_error(error: Exception, profile: Profile) -> str:
    if isinstance(error, DeviceError):
        return str(error)
    message = f"cannot start: {error.__cause__ or error}"
    if "Device or resource busy" in message:
        message += "; stop any other program that uses it"
        if profile.arrangement == "simultaneous" and len(profile.cameras) > 1:
            message += ", or if the cameras share a multiplexer, run setup with --arrangement multiplexer"
    return message


def _describe_mode_mismatch(settings: CameraSettings, actual_config: dict[str, Any]) -> str:
    def format_mode(frame_size: Size, sensor_size: Size, bit_depth: int) -> str:
        width, height = frame_size
        return f"{width}×{height} frames from a {bit_depth}-bit {sensor_size[0]}×{sensor_size[1]} mode"

    sensor_mode = actual_config["sensor"]
    requested = format_mode(settings.frame_size, settings.sensor_size, settings.bit_depth)
    nearest = format_mode(actual_config["main"]["size"], sensor_mode["output_size"], sensor_mode["bit_depth"])
    return f"does not support {requested}; the nearest is {nearest}"
