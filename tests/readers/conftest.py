import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

import pytest
from support.reader import FakeReaderHardware

from raspireader_pad.errors import UnscorableError
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.readers.camera_reader import CameraReader

TIMEOUT_S = 60


class PendingCapture:
    """A capture running in another thread."""

    def __init__(self, executor, reader, **request_options):
        self._hints = SimpleQueue()
        self.request = CaptureRequest(
            **{"deadline": time.monotonic() + TIMEOUT_S, **request_options}, on_hint=self._hints.put
        )
        self._future = executor.submit(reader.capture_presentation, self.request)

    def wait_for_hint(self, hint):
        while self._hints.get(timeout=TIMEOUT_S) != hint:
            pass
        return self

    def expire_deadline(self):
        """Set the deadline to the current time, so that no test depends on the machine's speed."""
        object.__setattr__(self.request, "deadline", time.monotonic())
        return self

    def get_presentation(self):
        return self._future.result(2 * TIMEOUT_S)

    def get_error(self):
        with pytest.raises(UnscorableError) as error_info:
            self.get_presentation()
        return error_info.value


@pytest.fixture
def exit_stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def hardware_factory(exit_stack):
    """A function that creates fake hardware, with an open `reader` and a `start_capture` method attached."""
    executor = exit_stack.enter_context(ThreadPoolExecutor(2))

    def create_hardware(before_open=lambda hardware: None, **options):
        hardware = exit_stack.enter_context(FakeReaderHardware(**options))
        before_open(hardware)
        hardware.reader = exit_stack.enter_context(CameraReader(hardware.profile))
        hardware.start_capture = lambda **options: PendingCapture(executor, hardware.reader, **options)
        return hardware

    return create_hardware


@pytest.fixture
def hardware(hardware_factory):
    return hardware_factory()
