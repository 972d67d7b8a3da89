"""The worker thread that captures and scores presentations, so that the event loop never blocks on them."""

import logging
import socket
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from queue import Queue, ShutDown, SimpleQueue

from msgspec.structs import replace

from raspireader_pad.errors import UnscorableError
from raspireader_pad.presentation import Presentation
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.service.captures import should_keep_capture
from raspireader_pad.service.drift import measure_image_quality
from raspireader_pad.service.prints import is_below_quality, prepare_print
from raspireader_pad.service.resources import ServiceResources
from raspireader_pad.service.state import Job, ScoringOutcome
from raspireader_pad.verdict import Reason, Result, select_stricter_level

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaintenanceTask:
    """An action that modifies `ServiceResources`, and the future that reports its completion."""

    action: Callable[[], None]
    future: Future[None]


class CallbackQueue:
    """Callbacks that other threads post to the event loop. Posting makes `wakeup_socket` readable."""

    def __init__(self) -> None:
        self._callbacks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.wakeup_socket, self._wakeup_writer = socket.socketpair()
        self.wakeup_socket.setblocking(False)
        self._wakeup_writer.setblocking(False)

    def post_callback(self, callback: Callable[[], None]) -> None:
        """Queue `callback`. Safe to call from any thread or from a signal handler."""
        self._callbacks.put(callback)
        with suppress(OSError):  # the socket is closed, or full and therefore already readable
            self._wakeup_writer.send(b"!")

    def run_callbacks(self) -> None:
        with suppress(BlockingIOError):
            self.wakeup_socket.recv(4096)
        while not self._callbacks.empty():
            self._callbacks.get()()

    def close(self) -> None:
        self.wakeup_socket.close()
        self._wakeup_writer.close()


class ScoringWorker:
    """Runs one task at a time, and posts each task's `on_done` callback to `callbacks`."""

    def __init__(self, resources: ServiceResources, callbacks: CallbackQueue) -> None:
        self._resources = resources
        self._callbacks = callbacks
        self._tasks: Queue[Callable[[], object]] = Queue()
        # A daemon thread, so that a hung camera cannot prevent the process from exiting.
        self._thread = threading.Thread(target=self._process_tasks, name="worker", daemon=True)

    def start_thread(self) -> None:
        self._thread.start()

    def submit_task(self, task: Callable[[], object]) -> None:
        with suppress(ShutDown):
            self._tasks.put(task)

    def submit_capture(
        self, request: CaptureRequest, job: Job, on_done: Callable[[ScoringOutcome], None]
    ) -> None:
        self.submit_task(
            lambda: self._callbacks.post_callback(partial(on_done, self._process_request(request, job)))
        )

    def submit_maintenance(self, task: MaintenanceTask, on_done: Callable[[], None]) -> None:
        self.submit_task(partial(self._run_maintenance, task, on_done))

    def stop_thread(self, timeout_s: float) -> None:
        self._tasks.shutdown()
        self._thread.join(timeout_s)

    def is_low_quality(self, min_quality: int, presentation: Presentation) -> bool:
        """The reader calls this during a capture, in any thread."""
        assert self._resources.detector
        return is_below_quality(presentation, self._resources.detector, min_quality)

    def _process_tasks(self) -> None:
        with suppress(ShutDown):
            while True:
                self._tasks.get()()

    def _run_maintenance(self, task: MaintenanceTask, on_done: Callable[[], None]) -> None:
        try:
            task.action()
        except Exception as error:
            task.future.set_exception(error)
        else:
            task.future.set_result(None)
        self._callbacks.post_callback(on_done)

    def _process_request(self, request: CaptureRequest, job: Job) -> ScoringOutcome:
        """Capture and score. An exception becomes an error result."""
        try:
            return self._capture_and_score(request, job)
        except UnscorableError as error:
            failure = error
        except Exception as error:
            # The exception's message is omitted from the log and the reply, since it may contain pixels.
            origin = traceback.extract_tb(error.__traceback__)[-1]
            failure = UnscorableError(Reason.INTERNAL_ERROR, f"{type(error).__name__} in {origin.name}")
            log.error("internal error: %s at %s:%s", failure, origin.filename, origin.lineno)
        level = select_stricter_level(self._resources.config.level, job.level)
        return ScoringOutcome(Result(reason=failure.reason, detail=failure.detail, level=level))

    def _capture_and_score(self, request: CaptureRequest, job: Job) -> ScoringOutcome:
        reader = self._resources.reader
        assert reader  # the daemon starts no capture without a reader and a detector
        start_time = time.monotonic()
        with reader.acquire_frames(request) as presentation:
            captured_at, capture_end_time = datetime.now(UTC), time.monotonic()
            request.on_capture()
            # Read only now, so that a model installed during the wait judges this finger.
            config, detector = self._resources.snapshot
            assert detector
            result = detector.judge(presentation, select_stricter_level(config.level, job.level))
            result, image_info = prepare_print(result, job.print_options, captured_at)
            should_keep = should_keep_capture(config.captures, result.verdict)
            presentation_copy = presentation.copy() if should_keep else None
            # Press scores have a different scale, so they are excluded from drift monitoring.
            is_drift_sample = config.metrics and result.score is not None and presentation.press is None
            quality = measure_image_quality(presentation) if is_drift_sample else None
        durations_s = {"queue": start_time - request.arrival_time, "capture": capture_end_time - start_time}
        timings_ms = {stage: round(seconds * 1000, 3) for stage, seconds in durations_s.items()}
        timings_ms |= result.timings_ms
        if reader.view_gap_ms is not None:
            timings_ms["view_gap"] = reader.view_gap_ms
        return ScoringOutcome(
            replace(result, timings_ms=timings_ms),
            captured_at,
            presentation_copy,
            quality,
            has_press=presentation.press is not None,
            is_doubtful=detector.doubtful(result),
            image_info=image_info,
        )
