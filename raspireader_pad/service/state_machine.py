"""The rule "one contact, one request, one reply", as a pure function. See docs/architecture.md.

It owns the queue, the contact, a due press and the lockout. It reads no clock and performs no I/O.
"""

import math
from dataclasses import replace
from typing import Any

from raspireader_pad.errors import UnscorableError
from raspireader_pad.service import state as types
from raspireader_pad.service.messages import SCORING_GRACE_S
from raspireader_pad.service.state import Capture, Contact, Context, Job, Reply, ScoringOutcome, State
from raspireader_pad.verdict import Reason, Result, Verdict, select_stricter_level

HEARTBEAT_TIMEOUT_S = 15.0
SCORING_TIMEOUT_S = 10.0  # from the capture of the still views, so it includes recording a press
AUDIT_TIMEOUT_S = 10.0
_FOLLOW_UP_TIMEOUT_S = 20.0  # a follow-up press cannot be interrupted, so it must end
_MAINTENANCE_TIMEOUT_S = 60.0

_HEARTBEAT_ERROR = UnscorableError(
    Reason.CAMERA_LOST, f"reader unresponsive: no heartbeat within {HEARTBEAT_TIMEOUT_S:g} s"
)
_CAPTURE_STALLED_ERROR = UnscorableError(
    Reason.INTERNAL_ERROR,
    f"capture or scoring stalled: no result within {SCORING_TIMEOUT_S:g} s of the capture,"
    f" or {SCORING_GRACE_S:g} s of the request's deadline or cancellation",
)
_MAINTENANCE_STALLED_ERROR = UnscorableError(
    Reason.INTERNAL_ERROR, f"reconfiguring the reader stalled (timeout {_MAINTENANCE_TIMEOUT_S:g} s)"
)
_NO_PRESS_MEMBER_ERROR = UnscorableError(
    Reason.WRONG_INPUT, "a press was requested, but the model has no press member"
)
_NO_CLIP_ERROR = UnscorableError(Reason.WRONG_INPUT, "a press was requested, but the reader returned no clip")
_NOT_LIFTED_ERROR = UnscorableError(Reason.TIMEOUT, "the finger was not lifted after the last request")
_LIFTED_ERROR = UnscorableError(Reason.FINGER_MOVED, "the finger was lifted before the press")
_TIMEOUT_ERROR = UnscorableError(Reason.TIMEOUT, "no finger was captured in time")
_CANCELLED_ERROR = UnscorableError(Reason.CANCELLED, "the request was cancelled")
_STOPPING_ERROR = UnscorableError(Reason.CANCELLED, "the daemon is stopping")


def apply_event(state: State, event: types.Event, context: Context) -> tuple[State, list[types.Effect]]:
    """Return the next state, and the effects to execute."""
    transition = _Transition(state, context)
    transition.handle_event(event)
    transition.expire_jobs()
    transition.start_next_task()
    return transition.state, transition.effects


def find_stall_error(state: State, context: Context) -> UnscorableError | None:
    """Detect a hang that may require a restart. Waiting for a finger or loading a model is not one."""
    if context.heartbeat_age_s > HEARTBEAT_TIMEOUT_S:
        return _HEARTBEAT_ERROR
    if capture := state.capture:
        return (
            _CAPTURE_STALLED_ERROR if capture.is_abandoned or context.now >= capture.stall_deadline else None
        )
    start_time = state.maintenance_start_time
    if start_time is not None and context.now - start_time > _MAINTENANCE_TIMEOUT_S:
        return _MAINTENANCE_STALLED_ERROR
    return None


def find_lockout_error(state: State, context: Context) -> UnscorableError | None:
    if remaining_s := state.lockout.get_remaining_s(context.now, context.config.lockout):
        return UnscorableError(Reason.LOCKED_OUT, f"too many spoofs; try again in {math.ceil(remaining_s)} s")
    return None


class _Transition:
    """Accumulates the state and the effects that result from one event."""

    def __init__(self, state: State, context: Context) -> None:
        self.state = state
        self.effects: list[types.Effect] = []
        self._context = context
        self._config = context.config
        self._now = context.now

    def handle_event(self, event: types.Event) -> None:
        capture = self.state.capture
        match event:
            case types.VerifyReceived():
                self._enqueue_request(event)
            case types.BadRequestReceived(sender, request_id, detail):
                job = Job(self._allocate_token(), sender, request_id, self._now)
                self._fail_job(job, UnscorableError(Reason.BAD_REQUEST, detail))
            case types.CancelReceived():
                self._cancel_request(event)
            case types.ClientDisconnected(token):
                self._cancel_job(token)
            case types.HintReceived(token, hint) if capture and capture.job.token == token:
                # The `lift` after a capture waits for its result, because a press may follow.
                if not (capture.is_abandoned or (capture.has_contact and hint == "lift")):
                    self.effects.append(types.SendGuidance(capture.job, hint))
            case types.ContactCaptured(token) if capture and capture.job.token == token:
                self._record_contact(capture)
            case types.CaptureFinished(token, outcome) if capture and capture.job.token == token:
                self._finish_capture(capture, outcome)
            case types.FingerLifted(empty_since):
                self._record_lift(empty_since)
            case types.AuditFinished(token, error):
                self._release_reply(token, error)
            case types.MaintenanceRequested():
                self._update_state(maintenance_count=self.state.maintenance_count + 1)
            case types.MaintenanceFinished():
                self._update_state(maintenance_start_time=None)
                if self.state.contact.phase == "awaiting_lift":  # a new reader has not been told
                    self._await_lift()
            case types.StopRequested():
                self._update_state(is_stopping=True)
                if capture:
                    self._cancel_job(capture.job.token)
            case types.WorkerStopped():
                self._abandon_capture(_STOPPING_ERROR)

    def expire_jobs(self) -> None:
        """End the jobs that are stalled, timed out or blocked."""
        if stall_error := find_stall_error(self.state, self._context):
            self._abandon_capture(stall_error)
        for job in self.state.queue:
            if error := _TIMEOUT_ERROR if self._now >= job.deadline else self._find_blocking_error(job):
                self._fail_job(job, error)
        for reply in self.state.unsent_replies:
            if self._now >= reply.deadline:
                self._release_reply(reply.job.token, f"the audit write timed out after {AUDIT_TIMEOUT_S:g} s")
        error = self._context.blocking_error
        if error and error.reason is Reason.MAINTENANCE and self.state.contact.phase == "available":
            self._await_lift()  # the lease holder may leave a finger on the platen

    def start_next_task(self) -> None:
        """If the worker is idle, start a maintenance task, else a request, else a continuous-mode job."""
        if self.state.queue and not self.state.capture:
            self._assign_contact(self.state.queue[0])  # its person may place a finger during maintenance
        state = self.state
        if capture := state.capture:
            is_preempted = state.maintenance_count or (state.queue and not capture.job.sender)
            if is_preempted and not (capture.has_contact or capture.is_follow_up or capture.is_interrupted):
                self._abort_capture(is_interrupted=True)
        elif state.is_stopping or state.maintenance_start_time is not None:
            return
        elif state.maintenance_count:
            self._update_state(
                maintenance_count=state.maintenance_count - 1, maintenance_start_time=self._now
            )
            self.effects.append(types.StartMaintenance())
        elif state.queue:
            self._update_state(queue=state.queue[1:])
            self._start_capture(state.queue[0])
        elif self._config.mode == "continuous" and not (
            self._context.has_reader_error or state.unsent_replies
        ):
            job = Job(self._allocate_token(), None, None, self._now)
            if not self._find_blocking_error(job):
                self._start_capture(job)

    # The queue.

    def _enqueue_request(self, event: types.VerifyReceived) -> None:
        token, deadline = self._allocate_token(), self._now + event.timeout_s
        job = Job(token, event.sender, event.request_id, self._now, deadline, event.level, event.press)
        job = replace(job, print_options=event.print_options, is_guided=event.is_guided)
        error, queue_length = self._find_blocking_error(job), self._config.queue_length
        if not error and len(self.state.list_pending_jobs()) > queue_length:
            error = UnscorableError(Reason.BUSY, f"the request queue is full (queue_length = {queue_length})")
        if error:
            self._fail_job(job, error)
        else:
            self._update_state(queue=(*self.state.queue, job))

    def _find_blocking_error(self, job: Job) -> UnscorableError | None:
        if self.state.is_stopping:
            return _STOPPING_ERROR
        if error := find_stall_error(self.state, self._context) or self._context.blocking_error:
            return error
        if job.is_press_due and not self._context.has_press_member:
            return _NO_PRESS_MEMBER_ERROR
        return find_lockout_error(self.state, self._context)

    def _cancel_request(self, event: types.CancelReceived) -> None:
        """Cancel the sender's jobs with that id, or else the only such job if a REQ socket sent it."""
        matches = [
            (job, job.sender)
            for job in self.state.list_unanswered_jobs()
            if job.sender and job.request_id == event.request_id
        ]
        jobs = [job for job, owner in matches if owner.connection is event.sender.connection] or [
            job for job, owner in matches if owner.is_req_socket and len(matches) == 1
        ]
        for job in jobs:
            self._cancel_job(job.token)
        # If the request has the same envelope as the cancel, its verdict is the only reply.
        if not any(job.sender == event.sender for job in jobs):
            self.effects.append(types.SendCancelReply(event.sender, event.request_id, bool(jobs)))

    def _cancel_job(self, token: int) -> None:
        if (capture := self.state.capture) and capture.job.token == token and not capture.is_cancelled:
            self._abort_capture(is_cancelled=True)
        for job in self.state.queue:
            if job.token == token:
                self._fail_job(job, _CANCELLED_ERROR)

    # The capture.

    def _start_capture(self, job: Job) -> None:
        job = replace(job, is_press_due=job.is_press_due or self._config.press == "always")
        self._assign_contact(job)
        self._update_state(capture=Capture(job, job.deadline + SCORING_GRACE_S))
        self.effects.append(types.StartCapture(job, job.arrival_time))

    def _abort_capture(self, **changes: Any) -> None:
        assert self.state.capture
        stall_deadline = min(self.state.capture.stall_deadline, self._now + SCORING_GRACE_S)
        self._update_capture(stall_deadline=stall_deadline, **changes)
        self.effects.append(types.AbortCapture())

    def _abandon_capture(self, error: UnscorableError) -> None:
        """Answer the running job with `error`. A later result from the worker is discarded."""
        if (capture := self.state.capture) and not capture.is_abandoned:
            self._abort_capture(is_abandoned=True)
            self._count_spoof(capture.is_touch_spoof)
            self._fail_job(capture.job, error)

    def _record_contact(self, capture: Capture) -> None:
        stall_deadline = min(capture.stall_deadline, self._now + SCORING_TIMEOUT_S)
        self._update_capture(has_contact=True, stall_deadline=stall_deadline)
        if self.state.contact.owner != capture.job.token:
            self._abort_capture(rejection=_NOT_LIFTED_ERROR)

    def _finish_capture(self, capture: Capture, outcome: ScoringOutcome) -> None:
        self._update_state(capture=None)
        if capture.is_abandoned:
            return
        job, result = capture.job, outcome.result
        is_spoof = result.verdict is Verdict.SPOOF
        error = capture.rejection
        if not error and result.score is not None:
            if self.state.contact.owner != job.token:
                error = _NOT_LIFTED_ERROR
            elif self._is_press_missing(job, outcome) and not (error := self._find_press_error(capture)):
                self._start_follow_up(job, is_touch_spoof=is_spoof)
                return
        if result.reason is Reason.CANCELLED and not (error or capture.is_follow_up):
            if not job.sender:
                self._release_contact(job, is_used=capture.has_contact)
                return
            if capture.is_interrupted and not capture.is_cancelled:
                self._update_state(queue=(job, *self.state.queue))
                return
        self._count_spoof(is_spoof or (capture.is_touch_spoof and (bool(error) or result.score is None)))
        if capture.has_contact:
            is_judged = not error and result.verdict in (Verdict.LIVE, Verdict.SPOOF)
            self.effects.append(types.SendGuidance(job, "lift", is_captured=is_judged))
        if error:
            self._fail_job(job, error)
        else:
            self._finish_job(job, outcome)

    def _is_press_missing(self, job: Job, outcome: ScoringOutcome) -> bool:
        policy = self._config.press
        is_due = job.is_press_due or policy == "always" or (policy == "doubtful" and outcome.is_doubtful)
        return is_due and not outcome.has_press

    def _find_press_error(self, capture: Capture) -> UnscorableError | None:
        """Return why no press can follow. The touch is never a fallback: that would bypass the press."""
        if capture.job.is_press_due:
            return _NO_CLIP_ERROR
        if capture.is_cancelled:
            return _CANCELLED_ERROR
        return _LIFTED_ERROR if capture.was_lifted else None

    def _start_follow_up(self, job: Job, *, is_touch_spoof: bool) -> None:
        job = replace(job, is_press_due=True, deadline=min(job.deadline, self._now + _FOLLOW_UP_TIMEOUT_S))
        stall_deadline = max(job.deadline, self._now) + SCORING_GRACE_S
        capture = Capture(job, stall_deadline, is_follow_up=True, is_touch_spoof=is_touch_spoof)
        self._update_state(capture=capture)
        self.effects.append(types.StartCapture(job, self._now, same_finger=True))

    def _count_spoof(self, is_spoof: bool) -> None:
        if is_spoof and self._context.has_cameras:
            self._update_state(lockout=self.state.lockout.add_spoof(self._now, self._config.lockout))
            self.effects.append(types.StoreLockout(self.state.lockout))

    # The contact.

    def _assign_contact(self, job: Job) -> None:
        if self.state.contact.phase == "available":
            self._set_contact(Contact("assigned", self._now, job.token))

    def _record_lift(self, empty_since: float) -> None:
        contact, capture = self.state.contact, self.state.capture
        if contact.phase == "awaiting_lift" and empty_since >= contact.since:
            if capture and not capture.is_abandoned:
                self._set_contact(Contact("assigned", empty_since, capture.job.token))
            else:
                self._set_contact(Contact("available", empty_since))
        elif contact.phase == "assigned" and empty_since > contact.since and capture:
            self._update_capture(was_lifted=True)
            if capture.is_follow_up and not capture.has_contact:
                self._abort_capture(rejection=_LIFTED_ERROR)

    def _release_contact(self, job: Job, *, is_used: bool) -> None:
        if self.state.contact.owner != job.token:
            return
        if is_used:
            self._await_lift()
        else:
            self._set_contact(Contact("available", self._now))

    def _await_lift(self) -> None:
        self._set_contact(Contact("awaiting_lift", self._now))
        self.effects.append(types.RequireLift(self._now))

    def _set_contact(self, contact: Contact) -> None:
        is_in_use = contact.phase != "available"
        if is_in_use != (self.state.contact.phase != "available"):
            self.effects.append(types.StoreContact(is_in_use))
        self._update_state(contact=contact)

    # The reply.

    def _fail_job(self, job: Job, error: UnscorableError) -> None:
        self._finish_job(job, self._build_error_outcome(job, error))

    def _finish_job(self, job: Job, outcome: ScoringOutcome) -> None:
        # Even with no capture: the finger may still be settling, or about to land.
        self._release_contact(job, is_used=True)
        # Spoof verdicts require a record too; otherwise an attacker could test spoofs without being audited.
        requires_record = self._config.audit.required and outcome.result.score is not None
        reply = Reply(job, outcome, requires_record, self._now + AUDIT_TIMEOUT_S)
        self._update_state(
            queue=tuple(other for other in self.state.queue if other.token != job.token),
            unsent_replies=(*self.state.unsent_replies, reply),
        )
        self.effects.append(types.WriteAuditRecord(reply))

    def _release_reply(self, token: int, audit_error: str | None) -> None:
        replies = self.state.unsent_replies
        if not (reply := next((reply for reply in replies if reply.job.token == token), None)):
            return
        self._update_state(unsent_replies=tuple(other for other in replies if other is not reply))
        if audit_error and reply.requires_record:
            outcome = self._build_error_outcome(reply.job, UnscorableError(Reason.AUDIT_FAILED, audit_error))
            reply = replace(reply, outcome=outcome, requires_record=False)
            self.effects.append(types.WriteAuditRecord(reply))
        self.effects.append(types.SendVerdict(reply))

    def _build_error_outcome(self, job: Job, error: UnscorableError) -> ScoringOutcome:
        retry_after_s = None
        if error.reason is Reason.LOCKED_OUT:
            retry_after_s = math.ceil(1000 * (self.state.lockout.end_time - self._now)) / 1000
        level = select_stricter_level(self._config.level, job.level)
        return ScoringOutcome(
            Result(reason=error.reason, detail=error.detail, level=level, retry_after_s=retry_after_s)
        )

    def _allocate_token(self) -> int:
        self._update_state(next_token=self.state.next_token + 1)
        return self.state.next_token

    def _update_capture(self, **changes: Any) -> None:
        assert self.state.capture
        self._update_state(capture=replace(self.state.capture, **changes))

    def _update_state(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
