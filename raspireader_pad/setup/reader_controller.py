"""The setup page's use of the reader: previews, adjustments, captures, and the lease on the cameras."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from raspireader_pad.errors import ConfigError, PadError, UnscorableError
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import Profile, View
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.readers.camera_reader import require_geometry
from raspireader_pad.setup.base_session import AdjustableSession, CaptureSession
from raspireader_pad.setup.page_task import PageTask
from raspireader_pad.setup.rendering import JsonObject, render_view, select_guidance
from raspireader_pad.verdict import Reason


class ReaderController:
    """Serializes access to the reader, since requests arrive on several threads."""

    def __init__(self, open_session: Callable[[], AbstractContextManager[CaptureSession]]) -> None:
        self._open_session = open_session
        self._session_stack = ExitStack()
        self._reader_lock = threading.Lock()  # held by a task or a preview
        self._task_lock = threading.Lock()
        self._task: PageTask | None = None
        self._notice: str | None = None  # why the last capture was cancelled
        self._preview_cache: tuple[dict[View, Image] | None, JsonObject] = None, {}
        self._is_released = False
        self.session = self._session_stack.enter_context(open_session())

    def close(self) -> None:
        """Cancel any task, and hold the reader lock permanently so that pending requests cannot use it."""
        self.cancel_capture("setup was stopped")
        self._reader_lock.acquire()
        self._session_stack.close()

    def describe_reader(self) -> JsonObject:
        session = self.session
        adjustable = session if isinstance(session, AdjustableSession) else None
        return {
            "reader": session.reader.name,
            "is_camera": session.reader.is_camera,
            "is_adjustable": bool(adjustable),
            "profile": session.profile,
            "has_geometry": _has_geometry(session.profile),
            "measurement": adjustable and adjustable.get_geometry_measurement(),
        }

    def get_status(self, capture_id: str | None) -> JsonObject:
        """Describe the running task. A call with that task's `capture_id` is its heartbeat."""
        if (task := self._task) and capture_id and capture_id == task.capture_id:
            task.record_heartbeat()
        return {
            "task": task and {"prompt": task.prompt, "hint": task.hint, "is_capture": bool(task.capture_id)},
            "notice": self._notice,
            "is_released": self._is_released,
        }

    def get_preview(self, *, of_target: bool) -> JsonObject:
        """Return each view's image and metrics. While a task is running, they are of the last frames."""
        frames = self.session.last_frames
        if not self._task:
            with self._reader_lock:
                frames = {} if self._is_released else self.session.get_preview_frames(of_target=of_target)
        cached_frames, preview = self._preview_cache
        if frames is not cached_frames:
            profile = self.session.profile
            preview = {
                "views": {view: render_view(view, frame, profile) for view, frame in frames.items()},
                "guidance": "Lay the wet target on the platen."
                if of_target
                else select_guidance(frames, profile),
            }
            self._preview_cache = frames, preview
        return preview

    def cancel_capture(self, cause: str) -> None:
        if (task := self._task) and task.capture_id:
            task.cancel_capture(cause)

    def release_cameras(self) -> None:
        """End the lease, so that the daemon serves while the page stays open."""
        if self.session.reader.is_camera:
            with self._run_task(PageTask("Returning the cameras", None)):
                self._is_released = True
                self._session_stack.close()

    def acquire_cameras(self) -> None:
        with self._run_task(PageTask("Taking the cameras", None)):
            if self._is_released:
                self.session = self._session_stack.enter_context(self._open_session())
                self._is_released = False

    @contextmanager
    def lock_adjustments(self, prompt: str) -> Iterator[AdjustableSession]:
        with self._run_task(PageTask(prompt, None)):
            if not isinstance(session := self._require_session(), AdjustableSession):
                raise ConfigError(f"the {session.reader.name} reader has no cameras to adjust")
            yield session

    def run_capture(
        self, task: PageTask, capture: Callable[[CaptureSession, CaptureRequest], Presentation]
    ) -> Presentation:
        """Return the result of `capture`, provided that the page still displays the prompt afterwards."""
        with self._run_task(task):
            try:
                presentation = capture(self._require_session(), task.request)
                task.confirm_page()
            except UnscorableError:
                if not task.cancellation_cause:
                    raise
                self._notice = f"{task.prompt}: the capture ended because {task.cancellation_cause}"
                raise UnscorableError(Reason.CANCELLED, self._notice) from None
            return presentation

    @contextmanager
    def _run_task(self, task: PageTask) -> Iterator[None]:
        with closing(task):
            if not self._task_lock.acquire(blocking=False):
                raise PadError("the reader is busy with another task")
            try:
                self._task, self._notice = task, None
                with self._reader_lock:
                    yield
            finally:
                self._task = None
                self._task_lock.release()

    def _require_session(self) -> CaptureSession:
        if self._is_released:
            raise PadError("the cameras are in service; choose Take the cameras first")
        return self.session


def _has_geometry(profile: Profile | None) -> bool:
    if not (profile and profile.cameras):
        return bool(profile and profile.views)
    try:
        require_geometry(profile)
    except ConfigError:
        return False
    return True
