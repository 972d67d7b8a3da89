"""Run the real daemon and picamera2 on the libcamera stub in a child process, with a shared platen."""

import logging
import multiprocessing
import signal
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from raspireader_pad.config import Config, load_config
from raspireader_pad.presentation import Image
from raspireader_pad.profile import Profile, reference_profile
from raspireader_pad.scoring.model import Model
from raspireader_pad.service.lifecycle import configure_allocator, open_daemon
from raspireader_pad.simulation import touch

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.reader import FakeReaderHardware

PROFILE = reference_profile(500)
EMPTY = -1


def build_camera_config(directory: Path, model_path: Path, **overrides: Any) -> Config:
    return Config(
        model=str(model_path),
        accept_model=Model.read(model_path).digest,
        allow_simulated=True,
        state_dir=str(directory),
        endpoint=f"ipc://{directory}/request",
        events=f"ipc://{directory}/events",
        **overrides,
    )


class SharedPlaten:
    """What the cameras see, in shared memory, so that a finger stays in place while the daemon is killed."""

    def __init__(self, finger_count: int) -> None:
        fingers = [touch(7, subject=subject) for subject in range(finger_count)]
        self.frames = [
            {view: finger.photograph(view, PROFILE, 0.0) for view in PROFILE.views} for finger in fingers
        ]
        self.finger_index = multiprocessing.RawValue("i", EMPTY)
        self.is_dark = multiprocessing.RawValue("b", False)
        self.is_moving = multiprocessing.RawValue("b", False)
        with FakeReaderHardware(PROFILE) as hardware:
            self.profile: Profile = hardware.profile

    def run_daemon(self, config_path: Path) -> None:
        """Serve requests until SIGTERM."""
        configure_allocator()
        logging.disable()
        with FakeReaderHardware(PROFILE) as hardware:
            for camera in hardware.cameras.values():
                camera.source = self._wrap_source(hardware, camera.source)
            with open_daemon(
                load_config(config_path), reload_config=lambda: load_config(config_path)
            ) as daemon:
                signal.signal(signal.SIGTERM, lambda *_: daemon.stop())
                daemon.run()

    def _wrap_source(self, hardware: Any, source: Any) -> Any:
        offset = 0

        def render_frame(time_ns: int) -> Image:
            nonlocal offset
            index = self.finger_index.value
            hardware.show_frames(**({} if index == EMPTY else self.frames[index]))
            frame = source(time_ns)
            if self.is_dark.value:  # new noise, so that the frames are valid
                return cv2.add(frame // 64, np.random.default_rng().integers(0, 2, frame.shape, np.uint8))
            offset = (offset + 2) % 22
            return np.roll(frame, offset, axis=0) if self.is_moving.value else frame

        return render_frame
