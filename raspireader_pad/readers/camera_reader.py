"""The hardware reader. A dedicated thread owns the cameras, so a blocked driver call cannot block callers."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

from raspireader_pad.errors import ConfigError, UnscorableError
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import Profile, View
from raspireader_pad.readers.base import CaptureRequest, Reader
from raspireader_pad.readers.camera import AbortCheck, CameraGroup, require_picamera2
from raspireader_pad.readers.capture import CaptureOperation
from raspireader_pad.readers.contact import ContactTracker
from raspireader_pad.readers.illumination import IlluminationMonitor
from raspireader_pad.readers.lights import Lights
from raspireader_pad.verdict import Reason, Verdict

log = logging.getLogger(__name__)

THREAD_TIMEOUT_S = 6.0  # opening or closing a camera takes about a second
LIFT_MONITOR_DURATION_S = 5.0  # of continuous monitoring; afterwards the platen is sampled at each idle check
_LIFT_SAMPLE_TIMEOUT_S = 5.0
_MIN_SWITCH_TIMEOUT_S = 2.4  # a multiplexer switch closes one camera and opens another
_TERMINATION_GRACE_S = 1.0  # after a request expires or is cancelled; shorter than the daemon's grace period
_IDLE_INTERVAL_S = 0.5  # between idle checks, and before the first recovery attempt
_MAX_RETRY_INTERVAL_S = 5.0


@dataclass(frozen=True)
class _CameraJob[T]:
    function: Callable[[AbortCheck], T]
    request: CaptureRequest = field(default_factory=CaptureRequest)
    future: Future[T] = field(default_factory=Future)
    abandoned: threading.Event = field(default_factory=threading.Event)


class CameraReader(Reader):
    """Captures with the cameras and lights that `profile` describes.

    Entering succeeds even if a camera is missing: `last_error` reports the cause, and the reader retries.
    """

    name = "picamera"
    is_camera = True

    def __init__(self, profile: Profile) -> None:
        if not profile.cameras:
            raise ConfigError(f"the profile {profile.name} has no cameras; run `raspireader-pad setup`")
        self.profile = profile
        self._cameras = CameraGroup(profile)
        self._contact_tracker = ContactTracker(profile)
        self._thread: threading.Thread | None = None
        self._heartbeat_time = time.monotonic()
        self._light_hold_count = 0
        self._lift_monitor_deadline = 0.0
        self._switch_timeout_s = _MIN_SWITCH_TIMEOUT_S
        self._min_light_response: float | None = None
        self._illumination: IlluminationMonitor | None = None
        self._jobs: SimpleQueue[_CameraJob[Any] | None] = SimpleQueue()

    def __enter__(self) -> Self:
        require_picamera2()
        if self._thread and self._thread.is_alive():
            raise UnscorableError(Reason.CAMERA_LOST, "the previous camera thread is still running")
        self._lights = Lights(self.profile.light_pins)
        if self._min_light_response is not None:
            self._illumination = IlluminationMonitor(
                self._cameras, self._lights, self._contact_tracker, self._min_light_response
            )
        self._jobs = SimpleQueue()
        self._closing = False
        self._heartbeat_time = time.monotonic()
        self._thread = threading.Thread(target=self._process_jobs, name="cameras", daemon=True)
        self._thread.start()
        try:
            with suppress(UnscorableError):  # reported through `last_error`
                self._submit_and_wait(_CameraJob(self._run_self_test))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread:
            self._closing = True
            self._lights.close()
            self._jobs.put(None)
            self._thread.join(THREAD_TIMEOUT_S)

    @property
    def heartbeat_time(self) -> float:
        return self._heartbeat_time if self._thread and not self._closing else time.monotonic()

    @property
    def is_overexposed(self) -> bool:
        return self._contact_tracker.is_overexposed

    def enable_monitoring(self, on_lift: Callable[[float], None], min_light_response: float) -> None:
        self._contact_tracker.lift_detector.on_lift = on_lift
        self._min_light_response = min_light_response

    def require_lift(self, since: float) -> None:
        self._contact_tracker.lift_detector.require_lift(since)
        self._lift_monitor_deadline = time.monotonic() + LIFT_MONITOR_DURATION_S
        self._jobs.put(None)  # wakes the camera thread

    def capture_presentation(self, request: CaptureRequest) -> Presentation:
        with self.acquire_frames(request) as presentation:
            return presentation.copy()

    @contextmanager
    def acquire_frames(self, request: CaptureRequest) -> Iterator[Presentation]:
        require_geometry(self.profile)
        mapped_buffers = ExitStack()
        job = _CameraJob(partial(self._run_capture, request, mapped_buffers), request)
        try:
            yield self._submit_and_wait(job)
        finally:  # runs immediately, unless the job was abandoned while blocked in the driver
            job.future.add_done_callback(lambda _: mapped_buffers.close())

    def capture_raw_frames(self, *views: View) -> dict[View, Image]:
        """Return a new illuminated frame of each of `views` (default: all), with or without a finger.

        The pixels are not validated, and the profile needs no geometry.
        """
        return self._submit_and_wait(
            _CameraJob(partial(self._read_raw_frames, views or tuple(self.profile.cameras)))
        )

    @contextmanager
    def keep_lights_on(self) -> Iterator[None]:
        """Leave the lights on between calls, so that a live preview does not flicker."""
        self._light_hold_count += 1
        try:
            yield
        finally:
            self._light_hold_count -= 1  # the next idle check turns them off

    def _submit_and_wait[T](self, job: _CameraJob[T]) -> T:
        if not self._thread or self._closing:
            raise UnscorableError(Reason.CAMERA_LOST, "the cameras are not open")
        request, grace_deadline = job.request, math.inf
        self._jobs.put(job)
        try:
            while not wait([job.future], _IDLE_INTERVAL_S / 2).done:
                now = time.monotonic()
                if termination_error := request.get_termination_error():
                    grace_deadline = min(grace_deadline, min(request.deadline, now) + _TERMINATION_GRACE_S)
                unresponsive_s = now - self._heartbeat_time
                if unresponsive_s > THREAD_TIMEOUT_S or now > grace_deadline:
                    self._lights.turn_off()
                    if termination_error and (
                        termination_error.reason is Reason.CANCELLED
                        or (unresponsive_s < self._switch_timeout_s and not self.last_error)
                    ):
                        raise termination_error
                    self.last_error = self.last_error or (
                        f"camera thread unresponsive for {unresponsive_s:.1f} s"
                        f" (timeout {THREAD_TIMEOUT_S} s, or {_TERMINATION_GRACE_S} s after the deadline)"
                    )
                    raise UnscorableError(Reason.CAMERA_LOST, self.last_error)
            return job.future.result()
        finally:
            job.abandoned.set()  # also on KeyboardInterrupt

    # The methods below run in the camera thread.

    def _process_jobs(self) -> None:
        retry_interval_s = _IDLE_INTERVAL_S
        try:
            while not self._closing:
                self._heartbeat_time = time.monotonic()
                try:
                    job = self._jobs.get(timeout=retry_interval_s if self.last_error else _IDLE_INTERVAL_S)
                except Empty:
                    if self.last_error:
                        job = _CameraJob(self._run_self_test)
                        retry_interval_s = min(2 * retry_interval_s, _MAX_RETRY_INTERVAL_S)
                    else:
                        job = _CameraJob(self._check_idle_streams)
                        retry_interval_s = _IDLE_INTERVAL_S
                self._heartbeat_time = time.monotonic()
                if job:
                    self._execute_job(job)
                if self._is_awaiting_lift and not self.last_error and self._jobs.empty():
                    self._execute_job(_CameraJob(self._monitor_lift))
        finally:
            self._cameras.close()
            while not self._jobs.empty():
                if job := self._jobs.get():
                    job.future.set_exception(UnscorableError(Reason.CANCELLED, "the reader is closing"))

    @property
    def _is_awaiting_lift(self) -> bool:
        return self._contact_tracker.lift_detector.is_awaiting_lift

    def _execute_job(self, job: _CameraJob[Any]) -> None:
        def check_abort() -> None:
            self._heartbeat_time = time.monotonic()
            if self._closing or job.abandoned.is_set():
                raise UnscorableError(Reason.CANCELLED, "the reader is closing")
            if termination_error := job.request.get_termination_error():
                raise termination_error

        try:
            check_abort()
            result = job.function(check_abort)
        except Exception as error:
            is_fault = not isinstance(error, UnscorableError) or error.reason.verdict is Verdict.FAULT
            self._lift_monitor_deadline = 0
            self._turn_off_unused_lights()
            if is_fault:
                # Messages from other libraries could contain pixel data.
                self._set_last_error(
                    str(error) if isinstance(error, UnscorableError) else type(error).__name__
                )
            job.future.set_exception(error)
            if is_fault:
                self._cameras.close()  # a stalled stream recovers only when its camera is reopened
        else:
            self._turn_off_unused_lights()
            job.future.set_result(result)

    def _turn_off_unused_lights(self) -> None:
        is_monitoring = self._is_awaiting_lift and time.monotonic() < self._lift_monitor_deadline
        if not (self._light_hold_count or (is_monitoring and not self.last_error)):
            self._lights.turn_off()

    def _set_last_error(self, message: str | None) -> None:
        if message != self.last_error:
            log.log(logging.ERROR if message else logging.INFO, "%s", message or "the cameras have recovered")
        self.last_error = message

    def _run_capture(
        self, request: CaptureRequest, mapped_buffers: ExitStack, check_abort: AbortCheck
    ) -> Presentation:
        if self.last_error:
            self._run_self_test(check_abort)
        operation = self._create_operation(request, mapped_buffers, check_abort)
        presentation = operation.capture_presentation()
        if operation.view_gap_s is not None:
            self.view_gap_ms = round(1000 * operation.view_gap_s, 1)
        self._lift_monitor_deadline = time.monotonic() + LIFT_MONITOR_DURATION_S
        return presentation

    def _create_operation(
        self, request: CaptureRequest, mapped_buffers: ExitStack, check_abort: AbortCheck
    ) -> CaptureOperation:
        start_time = max(request.arrival_time, self._lights.turn_on())
        return CaptureOperation(
            self._cameras,
            self._contact_tracker,
            request,
            start_time,
            check_abort,
            mapped_buffers,
            self._illumination,
        )

    def _read_raw_frames(self, views: tuple[View, ...], check_abort: AbortCheck) -> dict[View, Image]:
        start_time = max(time.monotonic(), self._lights.turn_on())
        return {
            view: self._cameras.open_camera(view).read_frame(start_time, check_abort).copy_image()
            for view in views
        }

    def _run_self_test(self, check_abort: AbortCheck) -> None:
        """Require two valid frames from each camera. FTIR is last, so that a multiplexer stays on it."""
        for view in sorted(self.profile.cameras):
            open_start_time = time.monotonic()
            self._cameras.open_camera(view)
            self._switch_timeout_s = max(_MIN_SWITCH_TIMEOUT_S, 2 * (time.monotonic() - open_start_time))
            start_time = max(time.monotonic(), self._lights.turn_on())
            for _ in range(2):
                self._cameras.read_valid_frame(view, start_time, check_abort)
        if self._illumination:
            self._illumination.check_lights(check_abort)
        self._set_last_error(None)

    def _check_idle_streams(self, check_abort: AbortCheck) -> None:
        self._cameras.require_streaming()
        if self._illumination and self._illumination.is_check_due():
            self._illumination.check_lights(check_abort)

    def _monitor_lift(self, check_abort: AbortCheck) -> None:
        """Watch for the captured finger to lift. Otherwise the next finger is mistaken for the same one."""
        sample_deadline = time.monotonic() + _LIFT_SAMPLE_TIMEOUT_S

        def should_stop(may_be_lifted: bool) -> bool:
            deadline = max(self._lift_monitor_deadline, sample_deadline if may_be_lifted else 0)
            return time.monotonic() >= deadline or not self._jobs.empty()

        with ExitStack() as mapped_buffers:
            self._create_operation(CaptureRequest(), mapped_buffers, check_abort).watch_for_lift(should_stop)


def require_geometry(profile: Profile) -> None:
    """Raise `ConfigError` unless `profile` has an FTIR camera and up-to-date geometry for every camera."""
    if "ftir" not in profile.cameras:
        raise ConfigError(f"the profile {profile.name} has no ftir camera, which finger detection requires")
    for view, camera in profile.cameras.items():
        if view not in profile.views or profile.views[view].size != camera.frame_size:
            width, height = camera.frame_size
            raise ConfigError(
                f"the profile {profile.name} has no geometry for the {view} camera's {width}×{height} frames;"
                " measure it with `raspireader-pad setup`"
            )
        measured_framing = profile.views[view].framing
        if measured_framing is not None and measured_framing != camera.framing:
            raise ConfigError(
                f"the {view} camera's geometry was measured with {measured_framing}, and it now has"
                f" {camera.framing}; measure it again with `raspireader-pad geometry` or `setup`"
            )
