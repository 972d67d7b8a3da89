"""Run the real daemon in a child process, with a reader whose behaviour each request selects.

A reader receives only a request's deadline, so the scenario (a finger number or a failure code) is encoded
in the timeout. Each client can then predict its own reply, regardless of concurrent clients.
"""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS, make_presentation

from raspireader_pad import Client
from raspireader_pad.config import Config
from raspireader_pad.errors import UnscorableError
from raspireader_pad.presentation import Presentation
from raspireader_pad.readers.base import CaptureRequest, Reader
from raspireader_pad.service import resources
from raspireader_pad.service.lifecycle import open_daemon
from raspireader_pad.verdict import Reason

FINGERS = {number: make_presentation(number) for number in (*LIVE_FINGERS, *SPOOF_FINGERS)}
CAMERA_FAULT, DRIVER_EXCEPTION, NO_FINGER = 50, 51, 52
_BASE_TIMEOUT_S = 300


def encode_scenario_timeout(scenario: int) -> int:
    """Return the request timeout, in seconds, that selects `scenario`."""
    return _BASE_TIMEOUT_S + scenario


class ScriptedReader(Reader):
    """Runs the scenario encoded in the timeout. Any other timeout captures `default_finger`."""

    name = "scripted"

    def __init__(self, default_finger: int = LIVE_FINGERS[0]) -> None:
        self._default_finger = default_finger

    def capture_presentation(self, request: CaptureRequest) -> Presentation:
        scenario = round(min(request.deadline - request.arrival_time, 1000)) - _BASE_TIMEOUT_S
        request.wait_interruptibly(1000 if scenario == NO_FINGER else 0)
        if scenario == CAMERA_FAULT:
            raise UnscorableError(Reason.CAMERA_LOST, "scripted camera fault")
        if scenario == DRIVER_EXCEPTION:
            raise RuntimeError
        return FINGERS.get(scenario, FINGERS[self._default_finger])


def build_config(socket_directory: Path, state_dir: Path, **overrides: Any) -> Config:
    return Config(
        reader="simulated",
        state_dir=str(state_dir),
        endpoint=f"ipc://{socket_directory}/request",
        events=f"ipc://{socket_directory}/events",
        **overrides,
    )


def fork_process(target: Callable[..., None], *arguments: object) -> BaseProcess:
    cv2.setNumThreads(0)  # OpenCV's thread pool is not fork-safe
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def run_scripted_daemon(config: Config, default_finger: int = LIVE_FINGERS[0]) -> None:
    """Serve requests until SIGTERM."""
    logging.disable()
    with (
        mock.patch.object(resources, "create_reader", lambda *_: ScriptedReader(default_finger)),
        open_daemon(config) as daemon,
    ):
        signal.signal(signal.SIGTERM, lambda *_: daemon.stop())
        daemon.run()


def get_socket_path(config: Config) -> Path:
    return Path(config.endpoint.removeprefix("ipc://"))


def wait_for_daemon(config: Config) -> None:
    deadline = time.monotonic() + 120
    while not get_socket_path(config).exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    with Client(config.endpoint, connect_timeout=60) as client:
        client.status(60)


def assert_true(condition: object, message: str) -> None:
    """Exit with `message` unless `condition` is true. Unlike `assert`, this is not removed by -O."""
    if not condition:
        raise SystemExit(f"FAILED: {message}")
