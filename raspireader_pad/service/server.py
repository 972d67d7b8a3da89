"""The daemon's event loop. Its thread owns the sockets, and connects the state machine to all I/O."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from importlib.metadata import version

import zmq

from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.service import messages
from raspireader_pad.service import state as types
from raspireader_pad.service.authorization import authorize_request
from raspireader_pad.service.dispatch import VerdictDispatcher
from raspireader_pad.service.readiness import ReadinessMonitor
from raspireader_pad.service.recorder import Recorder
from raspireader_pad.service.resources import ServiceResources
from raspireader_pad.service.scoring_worker import CallbackQueue, MaintenanceTask, ScoringWorker
from raspireader_pad.service.state_machine import apply_event, find_stall_error
from raspireader_pad.service.systemd import SystemdNotifier
from raspireader_pad.service.transport import EventPublisher, RequestSocket, Sender

_WORKER_STOP_TIMEOUT_S = 0.8
_AUDIT_STOP_TIMEOUT_S = 0.6
_MAX_POLL_TIMEOUT_S = 0.5
_MAX_UNSENT_REPLIES = 256  # beyond this, requests stay unread until the audit trail catches up
_REQ_GUIDANCE_DETAIL = "guidance needs a DEALER socket, because a REQ socket receives only one reply"


class Daemon:
    def __init__(
        self,
        resources: ServiceResources,
        request_socket: RequestSocket,
        publisher: EventPublisher,
        recorder: Recorder,
        callbacks: CallbackQueue,
    ) -> None:
        self._resources = resources
        self._request_socket = request_socket
        self._publisher = publisher
        self._recorder = recorder
        self._callbacks = callbacks
        self._dispatcher = VerdictDispatcher(resources, request_socket, publisher, recorder)
        self._readiness = ReadinessMonitor(resources, recorder.audit_writer)
        self._notifier = SystemdNotifier()
        self._worker = ScoringWorker(resources, callbacks)
        self._maintenance_tasks: deque[MaintenanceTask] = deque()
        self._capture_aborted = threading.Event()
        self._start_time = self._next_health_time = time.monotonic()
        self._is_stopping = False
        self._version = version("raspireader-pad")
        self.reload_requested = False  # may be set by a signal handler
        self._state = types.State()
        resources.on_lift = lambda empty_since: self._post_event(types.FingerLifted(empty_since))
        if resources.has_cameras:
            self._restore_state()

    def run(self) -> None:
        """Serve requests until `stop` is called."""
        request_socket = self._request_socket
        poller = zmq.Poller()
        for socket in (
            request_socket.monitor_socket,
            self._publisher.monitor_socket,
            self._callbacks.wakeup_socket,
        ):
            poller.register(socket, zmq.POLLIN)
        self._worker.start_thread()
        try:
            self._report_health()
            self._notifier.send_state("READY=1")
            while not self._is_stopping:
                self._process_connections()
                self._handle_event(types.TimePassed())
                self._report_health()
                is_backlogged = len(self._state.unsent_replies) >= _MAX_UNSENT_REPLIES
                poller.register(request_socket.socket, 0 if is_backlogged else zmq.POLLIN)
                timeout_s = min(self._next_health_time, self._state.get_next_deadline()) - time.monotonic()
                readable = dict(poller.poll(math.ceil(1000 * max(0, min(timeout_s, _MAX_POLL_TIMEOUT_S)))))
                self._callbacks.run_callbacks()
                if request_socket.socket in readable:
                    self._receive_request()
        finally:
            self._shut_down()

    def stop(self) -> None:
        """Make `run` return. Safe to call from any thread or from a signal handler."""
        self._is_stopping = True
        self._callbacks.post_callback(lambda: None)

    def run_maintenance(self, action: Callable[[], None]) -> None:
        """Run `action`, which may reopen the reader, on the worker thread and wait for it.

        A wait for a finger is interrupted and resumes; a captured finger gets its verdict first.
        Call this from a thread other than the event loop's. Raises `CancelledError` if the daemon stops.
        """
        task = MaintenanceTask(action, Future())
        self._maintenance_tasks.append(task)
        self._post_event(types.MaintenanceRequested())
        if self._is_stopping:
            raise CancelledError
        task.future.result()

    def announce_change(self, event: str) -> None:
        """Audit and publish the current configuration and model. Safe to call from any thread."""
        self._recorder.record_change(event, self._resources.snapshot)
        self._callbacks.post_callback(self._schedule_health_event)

    def get_status(self, request_id: str | None = None) -> messages.Status:
        resources, state, context = self._resources, self._state, self._build_context()
        config, detector = resources.snapshot
        blocker, detail = self._readiness.find_blocker(state, context)
        return messages.Status(
            id=request_id,
            reader_id=config.reader_id,
            ready=blocker is None,
            blocked_by=messages.categorize_blocker(blocker),
            cause=blocker,
            detail=detail,
            warnings=self._recorder.audit_writer.warnings,
            model=detector.model.digest if detector else None,
            reader=resources.reader_name,
            mode=config.mode,
            level=config.level,
            contact=state.contact.phase,
            simulated=resources.simulated,
            pending=len(state.list_pending_jobs()),
            locked_out_s=round(state.lockout.get_remaining_s(context.now, config.lockout), 3),
            verdicts=dict(self._dispatcher.verdict_counts),
            uptime_s=round(context.now - self._start_time, 1),
            boot_id=self._publisher.boot_id,
            version=self._version,
        )

    def _restore_state(self) -> None:
        store, contact = self._recorder.state_store, types.Contact()
        if store.load_contact():
            contact = types.Contact("awaiting_lift", time.monotonic())
            self._execute_effect(types.RequireLift(contact.since))
        self._state = types.State(contact=contact, lockout=store.load_lockout())

    def _build_context(self) -> types.Context:
        resources, now = self._resources, time.monotonic()
        (config, detector), reader = resources.snapshot, resources.reader
        return types.Context(
            now=now,
            config=config,
            blocking_error=resources.blocking_error,
            has_reader_error=not reader or reader.last_error is not None,
            heartbeat_age_s=now - reader.heartbeat_time if reader else 0.0,
            has_press_member=bool(detector and detector.model.manifest.press),
            has_cameras=resources.has_cameras,
        )

    def _post_event(self, event: types.Event) -> None:
        """Queue an event from any thread."""
        self._callbacks.post_callback(partial(self._handle_event, event))

    def _handle_event(self, event: types.Event) -> None:
        self._state, effects = apply_event(self._state, event, self._build_context())
        for effect in effects:
            self._execute_effect(effect)

    def _execute_effect(self, effect: types.Effect) -> None:
        match effect:
            case types.StartCapture():
                self._start_capture(effect)
            case types.AbortCapture():
                self._capture_aborted.set()
            case types.StartMaintenance():
                self._worker.submit_maintenance(
                    self._maintenance_tasks.popleft(),
                    partial(self._handle_event, types.MaintenanceFinished()),
                )
            case types.RequireLift(since):
                if reader := self._resources.reader:
                    reader.require_lift(since)
            case types.StoreContact(is_in_use):
                if self._resources.has_cameras:
                    self._worker.submit_task(partial(self._recorder.state_store.save_contact, is_in_use))
            case types.StoreLockout(lockout):
                self._recorder.record_spoof(lockout)
                if lockout.end_time > time.monotonic():
                    self._publisher.publish_event("health", self.get_status())
            case types.WriteAuditRecord(reply):
                token = reply.job.token
                self._dispatcher.audit_verdict(
                    reply, lambda error: self._post_event(types.AuditFinished(token, error))
                )
            case types.SendGuidance():
                self._dispatcher.send_guidance(effect)
            case types.SendVerdict(reply):
                self._readiness.record_result(reply.outcome.result)
                self._dispatcher.send_verdict(reply)
            case types.SendCancelReply(sender, request_id, found):
                reader_id = self._resources.config.reader_id
                self._request_socket.send_reply(
                    sender, messages.CancelReply(id=request_id, reader_id=reader_id, found=found)
                )

    def _start_capture(self, effect: types.StartCapture) -> None:
        job, min_quality = effect.job, effect.job.print_options.min_quality
        request = CaptureRequest(
            arrival_time=effect.start_time,
            deadline=job.deadline,
            on_hint=lambda hint: self._post_event(types.HintReceived(job.token, hint)),
            on_capture=partial(self._post_event, types.ContactCaptured(job.token)),
            press=job.is_press_due,
            same_finger=effect.same_finger,
            is_low_quality=partial(self._worker.is_low_quality, min_quality) if min_quality else None,
        )
        self._capture_aborted = request.cancelled
        self._worker.submit_capture(
            request, job, lambda outcome: self._handle_event(types.CaptureFinished(job.token, outcome))
        )

    def _receive_request(self) -> None:
        sender, frames = self._request_socket.receive_request()
        match request := authorize_request(messages.parse_request(frames), sender.role):
            case messages.VerifyRequest():
                self._handle_event(_build_verify_event(sender, request))
            case messages.CancelRequest():
                self._handle_event(types.CancelReceived(sender, request.id))
            case messages.StatusRequest():
                self._request_socket.send_reply(sender, self.get_status(request.id))
            case messages.BadRequest():
                self._handle_event(types.BadRequestReceived(sender, request.id, request.detail))

    def _process_connections(self) -> None:
        senders = [job.sender for job in self._state.list_unanswered_jobs() if job.sender]
        self._request_socket.limit_connections(senders)
        self._publisher.limit_connections()
        for job in self._state.list_pending_jobs():
            if job.sender and job.sender.is_disconnected:
                self._handle_event(types.ClientDisconnected(job.token))

    def _schedule_health_event(self) -> None:
        self._next_health_time = time.monotonic()

    def _report_health(self) -> None:
        if not find_stall_error(self._state, self._build_context()):
            self._notifier.ping_watchdog()
        status = self.get_status()
        self._notifier.set_status(status.format_summary())
        self._recorder.record_status(status)
        if time.monotonic() >= self._next_health_time:
            self._publisher.publish_event("health", status)
            self._next_health_time = time.monotonic() + self._resources.config.health_interval_s

    def _shut_down(self) -> None:
        self._is_stopping = True
        self._notifier.send_state("STOPPING=1")
        self._handle_event(types.StopRequested())
        self._worker.stop_thread(_WORKER_STOP_TIMEOUT_S)
        self._callbacks.run_callbacks()
        self._handle_event(types.WorkerStopped())
        self._recorder.audit_writer.flush_queue(_AUDIT_STOP_TIMEOUT_S)
        self._callbacks.run_callbacks()
        for reply in self._state.unsent_replies:
            self._handle_event(
                types.AuditFinished(reply.job.token, "the daemon stopped during the audit write")
            )
        for task in list(self._maintenance_tasks):
            task.future.cancel()


def _build_verify_event(sender: Sender, request: messages.VerifyRequest) -> types.Event:
    if request.guidance and sender.is_req_socket:
        return types.BadRequestReceived(sender, request.id, _REQ_GUIDANCE_DETAIL)
    return types.VerifyReceived(
        sender,
        request.id,
        timeout_s=request.timeout_ms / 1000,
        press=request.mode == "press" or bool(request.press),
        level=request.level,
        print_options=types.PrintOptions(request.image_format, request.min_quality),
        is_guided=request.guidance,
    )
