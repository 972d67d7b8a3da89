"""Fake reader hardware: the real picamera2 on a fake libcamera, and the real gpiod on fake chips.

    with FakeReaderHardware() as hardware, CameraReader(hardware.profile) as reader:  # or a daemon
        hardware.queue_fingers(touch(7, subject=1), touch(7, subject=1, material="gelatin"))
        live = reader.capture_presentation(CaptureRequest())
        spoof = reader.capture_presentation(CaptureRequest(press=True))

Queued fingers respond to the reader's hints. `place_finger`, `show_frames` and `lift_finger` act at once.
"""

import time
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from unittest import mock

import cv2
import numpy as np
from msgspec.structs import replace

from raspireader_pad.profile import NO_PROCESSING, CameraSettings, reference_profile
from raspireader_pad.readers.camera_reader import CameraReader
from raspireader_pad.simulation import SITES, press_force
from raspireader_pad.simulation.cameras import photograph
from support import fake_libcamera
from support.fake_gpio import install_gpio

MULTIPLEXER_PINS = (4, 17, 18)
MULTIPLEXER_LEVELS = {"direct": (0, 0, 1), "ftir": (0, 1, 0)}
_FORCE_STEP_COUNT = 8  # a press is interpolated between frames rendered at these steps
_NOISE_OFFSET_COUNT = 100_000


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {timeout_s} s"
        time.sleep(0.02)


class FakeReaderHardware:
    """`geometry` is a profile with the true optics. `profile` is that profile with the fake cameras added.

    `arrangement` is a value of `--arrangement`. `sensor` is a key of `SENSORS`, or one for each view.
    Behind a GPIO multiplexer, both values of `cameras` are the one module that the system lists.
    """

    def __init__(
        self,
        geometry=None,
        *,
        arrangement="simultaneous",
        views=("direct", "ftir"),
        frame_rate=15,
        sensor="ov5647",
        board="pi4",
    ):
        geometry = geometry or reference_profile(500)
        self._geometry = replace(geometry, views={view: geometry.views[view] for view in views})
        self._arrangement, self._frame_rate, self._board = arrangement, frame_rate, board
        self._sensors = [sensor] * len(views) if isinstance(sensor, str) else list(sensor)
        self._empty_frames = {
            view: photograph(None, view, geometry, SITES[0], np.random.default_rng(0)) for view in views
        }
        self._render_view = self._empty_frames.__getitem__
        self._queued_fingers = deque()
        self._finger = None
        self._is_finger_from_queue = False
        self._press_start_time = None
        self.hints = []

    def __enter__(self):
        self._exit_stack = ExitStack()
        self.gpio = self._exit_stack.enter_context(install_gpio(self._board))
        self._exit_stack.enter_context(
            mock.patch.object(CameraReader, "acquire_frames", self._wrap_hints(CameraReader.acquire_frames))
        )
        sources = {view: self._create_source(view) for view in self._geometry.views}
        has_gpio_multiplexer = self._arrangement == "gpio-multiplexer"
        if has_gpio_multiplexer:
            modules = self._install_gpio_multiplexer(sources)
        else:
            modules = fake_libcamera.install_cameras(
                list(sources.values()), self._arrangement == "multiplexer", self._sensors, self._board
            )
        self.cameras = dict(zip(sources, modules, strict=True))
        self.profile = replace(
            self._geometry,
            cameras={view: self._create_settings(view) for view in sources},
            arrangement=self._arrangement.removeprefix("gpio-"),
            multiplexer_pins=MULTIPLEXER_PINS if has_gpio_multiplexer else (),
            frame_rate=self._frame_rate,
            processing=NO_PROCESSING,
        )
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    @property
    def lights_on(self):
        return any(self.gpio.get_levels(self._geometry.light_pins))

    def render_frames(self, finger, force=0.0):
        """Render each camera's view of a `simulation.Touch`."""
        return {view: finger.photograph(view, self._geometry, force) for view in self._geometry.views}

    def show_frames(self, **frames):
        """Show an arbitrary image to each named camera, and an empty platen to the others."""
        self._finger, self._render_view = None, (self._empty_frames | frames).__getitem__

    def lift_finger(self):
        self.show_frames()

    def place_finger(self, finger):
        """Place a `simulation.Touch`. Its force starts to rise at the `press_harder` hint."""
        render_step = cache(
            lambda view, step: finger.photograph(view, self._geometry, step / _FORCE_STEP_COUNT)
        )
        for view in self._geometry.views:
            render_step(view, 0)

        def render_view(view):
            if self._press_start_time is None or view != "ftir":
                return render_step(view, 0)
            position = _FORCE_STEP_COUNT * press_force(time.monotonic() - self._press_start_time)
            step = min(int(position), _FORCE_STEP_COUNT - 1)
            return cv2.addWeighted(
                render_step(view, step), step + 1 - position, render_step(view, step + 1), position - step, 0
            )

        self._render_step, self._press_start_time, self._is_finger_from_queue = render_step, None, False
        self._finger, self._render_view = finger, render_view

    def queue_fingers(self, *fingers):
        """Each finger is placed at the `place` hint, and lifted when the next capture begins."""
        self._queued_fingers.extend(fingers)

    def _install_gpio_multiplexer(self, sources):
        views_by_levels = {levels: view for view, levels in MULTIPLEXER_LEVELS.items()}

        def get_port():
            return views_by_levels.get(self.gpio.get_levels(MULTIPLEXER_PINS))

        [module] = fake_libcamera.install_cameras(
            [lambda time_ns: sources[module.get_port()](time_ns)],
            sensors=self._sensors[:1],
            board=self._board,
        )
        module.get_port = get_port
        return [module] * len(sources)

    def _create_settings(self, view):
        """Return settings with which the camera reproduces its source."""
        module = self.cameras[view]
        mode, gain = module.sensor.default_mode, module.sensor.gain_limits[0]
        return CameraSettings(
            id=module.id,
            sensor_size=mode.size,
            bit_depth=mode.bit_depth,
            size=self._geometry.views[view].size,
            exposure_us=round(fake_libcamera.REFERENCE_EXPOSURE_US / gain),
            gain=gain,
            lens_position=fake_libcamera.SHARPEST_LENS_POSITION if module.sensor.has_focus_motor else None,
            multiplexer_levels=MULTIPLEXER_LEVELS[view] if self._arrangement == "gpio-multiplexer" else (),
        )

    def _wrap_hints(self, acquire_frames):
        @contextmanager
        def acquire_frames_with_hint_handler(reader, request):
            original_on_hint = request.on_hint

            def handle_hint(hint):
                self.hints.append(hint)
                if hint == "place" and self._queued_fingers:
                    self.place_finger(self._queued_fingers.popleft())
                    self._is_finger_from_queue = True
                    prerender_press()
                elif hint == "press_harder" and self._finger:
                    self._press_start_time = time.monotonic()
                original_on_hint(hint)

            def prerender_press():
                """Fill the cache, so that rendering does not delay the frames of a press."""
                for step in range(_FORCE_STEP_COUNT + 1) if request.press and self._finger else ():
                    self._render_step("ftir", step)

            if self._is_finger_from_queue and not request.same_finger:
                self._is_finger_from_queue = False
                self.lift_finger()
            prerender_press()
            vars(request)["on_hint"] = handle_hint  # not a copy, because a test may change the deadline later
            try:
                with acquire_frames(reader, request) as presentation:
                    yield presentation
            finally:
                vars(request)["on_hint"] = original_on_hint

        return acquire_frames_with_hint_handler

    def _create_source(self, view):
        width, height = self._geometry.views[view].size
        # Each frame uses a different slice of one noise buffer, so that no two frames are identical.
        noise_length = 3 * (width + 1) * (height + 1) + _NOISE_OFFSET_COUNT
        noise = np.random.default_rng(1).integers(0, 3, noise_length, np.uint8)
        offsets, frame = count(), np.empty((height + height % 2, width + width % 2, 3), np.uint8)

        def render_frame(_exposure_start_ns):
            image = self._render_view(view) if self.lights_on else self._empty_frames[view] // 4
            if image.ndim == 2:
                image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
            if image.shape[:2] != (height, width):
                image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
            if image.shape != frame.shape:  # streams have even dimensions; the reader crops the padding
                image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            frame_noise = noise[next(offsets) % _NOISE_OFFSET_COUNT :][: image.size].reshape(image.shape)
            return cv2.addWeighted(image, 1, frame_noise, 1, -1, frame)

        return render_frame
