"""The state machine and the lift detector, against a model of physical contacts, clients and the worker."""

import math
import sys
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from raspireader_pad.config import Config, LockoutSettings
from raspireader_pad.readers.lift import LiftDetector
from raspireader_pad.service import state as types
from raspireader_pad.service.connections import Connection
from raspireader_pad.service.lockout import Lockout
from raspireader_pad.service.resources import CAMERAS_LEASED_ERROR
from raspireader_pad.service.state_machine import AUDIT_TIMEOUT_S, SCORING_TIMEOUT_S, apply_event
from raspireader_pad.service.transport import Sender
from raspireader_pad.verdict import Reason, Result

FRAME_PERIOD_S = 0.11
LIFT_FRAME_COUNT = 4


@dataclass(eq=False)
class Finger:
    """One physical contact. It `is_used` once a request has ended while it touched the platen."""

    kind: str
    is_used: bool = False
    scored_by: str | None = None


@dataclass
class WorkerCapture:
    effect: types.StartCapture
    name: str  # unique across restarts
    is_aborted: bool = False
    finger: Finger | None = None


class DaemonModel(RuleBasedStateMachine):
    """Executes the effects as the daemon does. The reader may ignore a required lift, which must be safe."""

    def __init__(self):
        super().__init__()
        self.now, self.boot_count, self.request_count = 0.0, 0, 0
        self.config = Config(queue_length=2, lockout=LockoutSettings(after_spoofs=2))
        self.finger = None
        self.is_marker_stored, self.stored_lockout, self.is_leased = False, Lockout(), False
        self.reply_counts, self.senders, self.arrival_times = Counter(), {}, {}
        self.press_required, self.audited, self.evidence, self.live_ids = set(), set(), {}, []
        self.start_daemon()

    @initialize(
        mode=st.sampled_from(["request", "continuous"]), press=st.sampled_from(["on_request", "doubtful"])
    )
    def configure(self, mode, press):
        self.config = replace(self.config, mode=mode, press=press)

    def start_daemon(self):
        self.boot_count += 1
        self.capture, self.is_maintaining, self.audit_queue = None, False, []
        self.open_reader()
        contact = types.Contact()
        if self.is_marker_stored:
            contact = types.Contact("awaiting_lift", self.now)
            self.lift_detector.require_lift(self.now)
        self.state = types.State(contact=contact, lockout=self.stored_lockout)

    def open_reader(self):
        self.lift_detector = LiftDetector()
        self.lift_detector.on_lift = lambda empty_since: self.send_event(types.FingerLifted(empty_since))

    def get_name(self, job):
        return job.request_id or f"continuous-{self.boot_count}-{job.token}"

    def send_event(self, event):
        self.now += 0.001
        error = CAMERAS_LEASED_ERROR if self.is_leased else None
        context = types.Context(now=self.now, config=self.config, blocking_error=error)
        self.state, effects = apply_event(self.state, event, context)
        for effect in effects:
            self.execute_effect(effect)

    def execute_effect(self, effect):
        match effect:
            case types.StartCapture(job):
                assert not (self.capture or self.is_maintaining or self.is_leased)
                assert effect.same_finger or not self.state.lockout.get_remaining_s(
                    self.now, self.config.lockout
                )
                self.capture = WorkerCapture(effect, self.get_name(job))
            case types.AbortCapture():
                self.capture.is_aborted = True
            case types.StartMaintenance():
                assert not (self.capture or self.is_maintaining)
                self.is_maintaining = True
            case types.RequireLift(since):
                self.lift_detector.require_lift(since)
            case types.StoreContact(is_in_use):
                self.is_marker_stored = is_in_use
            case types.StoreLockout(lockout):
                self.stored_lockout = lockout
            case types.WriteAuditRecord(reply):
                self.audit_queue.append(reply)
                self.check_decision(reply)
            case types.SendVerdict(reply):
                self.check_verdict(reply)

    def check_decision(self, reply):
        name = self.get_name(reply.job)
        if reply.outcome.result.score is not None:
            finger, frame_time, has_press, was_used = self.evidence[name]
            assert not was_used, "the contact belonged to an earlier request"
            assert finger.scored_by is None, "one contact answered two requests"
            finger.scored_by = name
            assert frame_time > self.arrival_times.get(name, -math.inf), "the frames predate the request"
            assert has_press or name not in self.press_required, "a due press was skipped"

    def check_verdict(self, reply):
        name, result = self.get_name(reply.job), reply.outcome.result
        self.reply_counts[name] += 1
        assert reply.job.sender is self.senders.get(name)
        if result.score is not None:
            assert (name, result.reason) in self.audited, "a score was sent without its audit record"
        if result:
            self.live_ids.append(name)

    def mark_finger_used(self):
        if self.finger:
            self.finger.is_used = True

    @rule(press=st.booleans(), timeout_s=st.sampled_from([0, 1, 30, 30]))
    def send_random_request(self, press, timeout_s):
        self.send_request(press, timeout_s)

    def send_request(self, press=False, timeout_s=30):
        self.request_count += 1
        name = f"request-{self.request_count}"
        self.senders[name] = Sender((name.encode(),), False, Connection(is_open=True))
        self.arrival_times[name] = self.now
        if press:
            self.press_required.add(name)
        self.send_event(types.VerifyReceived(self.senders[name], name, timeout_s, press))
        return name

    @precondition(lambda self: self.state.list_unanswered_jobs())
    @rule(index=st.integers(0, 3), disconnects=st.booleans())
    def cancel_request(self, index=0, disconnects=False):
        jobs = self.state.list_unanswered_jobs()
        job = jobs[index % len(jobs)]
        self.send_event(
            types.ClientDisconnected(job.token)
            if disconnects
            else types.CancelReceived(job.sender, job.request_id)
        )

    @rule(kind=st.sampled_from(["live", "live", "doubtful", "spoof"]))
    def place_finger(self, kind="live"):
        self.finger = self.finger or Finger(kind)

    @rule(frame_count=st.sampled_from([0, 2, LIFT_FRAME_COUNT, LIFT_FRAME_COUNT]))
    def lift_finger(self, frame_count=LIFT_FRAME_COUNT):
        self.finger = None
        self.expose_frames(frame_count, is_dark=False)

    @rule(frame_count=st.integers(1, 6), is_dark=st.booleans())
    def expose_frames(self, frame_count, is_dark):
        for _ in range(frame_count):
            self.now += FRAME_PERIOD_S
            self.lift_detector.record_frame(self.now, is_lit_and_empty=not (self.finger or is_dark))

    @precondition(lambda self: self.capture)
    @rule(step_count=st.integers(1, 2), ignores_lift=st.booleans())
    def run_worker(self, step_count=2, ignores_lift=False):
        for _ in range(step_count):
            if self.capture:
                self.run_worker_step(ignores_lift)

    def run_worker_step(self, ignores_lift):
        capture = self.capture
        job, finger = capture.effect.job, capture.finger
        if finger:
            reason, score = (Reason.ATTACK_DETECTED, 0.9) if finger.kind == "spoof" else (Reason.OK, 0.1)
            is_doubtful = finger.kind == "doubtful" and not job.is_press_due
            if self.config.press == "always" or (is_doubtful and self.config.press == "doubtful"):
                self.press_required.add(capture.name)
            result = Result(reason=reason, score=score)
            self.finish_capture(
                types.ScoringOutcome(result, has_press=job.is_press_due, is_doubtful=is_doubtful)
            )
        elif capture.is_aborted or self.now >= job.deadline:
            self.fail_capture(Reason.CANCELLED if capture.is_aborted else Reason.TIMEOUT)
        elif self.finger and (
            ignores_lift or capture.effect.same_finger or not self.lift_detector.is_awaiting_lift
        ):
            capture.finger, frame_time = self.finger, capture.effect.start_time + 1e-6  # the earliest allowed
            self.evidence[capture.name] = self.finger, frame_time, job.is_press_due, self.finger.is_used
            self.lift_detector.record_capture(self.now)
            self.send_event(types.ContactCaptured(job.token))

    @rule(kind=st.sampled_from(["live", "doubtful"]), step_count=st.integers(0, 4), is_new=st.booleans())
    def run_transaction(self, kind, step_count, is_new):
        """A usual sequence, so that random runs often reach the states in which a finger is scored."""
        if self.is_maintaining:
            self.finish_maintenance()
        if is_new:
            self.lift_finger()
        self.send_request()
        self.place_finger(kind)
        self.run_worker(step_count)

    @precondition(lambda self: self.capture)
    @rule(reason=st.just(Reason.CAMERA_LOST))
    def fail_capture(self, reason):
        self.finish_capture(types.ScoringOutcome(Result(reason=reason)))

    def finish_capture(self, outcome):
        capture, self.capture = self.capture, None
        job, audit_count = capture.effect.job, len(self.audit_queue)
        self.send_event(types.CaptureFinished(job.token, outcome))
        if any(reply.job.token == job.token for reply in self.audit_queue[audit_count:]):
            self.mark_finger_used()

    @precondition(lambda self: self.audit_queue)
    @rule(error=st.sampled_from([None, None, "disk full"]))
    def write_audit_records(self, error=None):
        replies, self.audit_queue = self.audit_queue, []
        for reply in replies:
            if not error:
                self.audited.add((self.get_name(reply.job), reply.outcome.result.reason))
            self.send_event(types.AuditFinished(reply.job.token, error))

    @rule(duration_s=st.sampled_from([0.5, 4, 40]))
    def advance_time(self, duration_s):
        self.now += duration_s
        self.send_event(types.TimePassed())

    @rule(press=st.sampled_from(["on_request", "doubtful", "always"]))
    def switch_model_and_configuration(self, press):
        self.config = replace(self.config, press=press)

    @rule()
    def request_reload(self):
        self.send_event(types.MaintenanceRequested())

    @precondition(lambda self: self.is_maintaining)
    @rule(is_leased=st.sampled_from([False, False, True]))
    def finish_maintenance(self, is_leased=False):
        if self.is_leased:
            self.mark_finger_used()
        self.is_leased, self.is_maintaining = is_leased, False
        self.open_reader()
        self.send_event(types.MaintenanceFinished())

    @rule()
    def crash_and_restart(self):
        if self.capture or self.is_leased:
            self.mark_finger_used()
        for job in self.state.list_unanswered_jobs():  # its client sees the connection close
            self.reply_counts[job.request_id] += 1
        self.start_daemon()

    @invariant()
    def check_each_request_is_pending_or_answered_once(self):
        unanswered = Counter(job.request_id for job in self.state.list_unanswered_jobs())
        assert all(self.reply_counts[name] + unanswered[name] == 1 for name in self.senders)

    def teardown(self):
        """From any state, every request is answered, and the next live finger gets `live`."""
        if sys.exception():  # a second failure would hide the first
            return
        self.finger = None
        self.request_reload()
        for _ in range(100):
            if self.is_maintaining:
                self.finish_maintenance()
            self.advance_time(1)
            self.write_audit_records()
            if not (self.state.maintenance_count or self.is_maintaining or self.state.list_unanswered_jobs()):
                break
            self.run_worker()
        assert all(self.reply_counts[name] == 1 for name in self.senders)
        self.advance_time(self.config.lockout.longest_delay_s)
        name = self.send_request()
        self.run_worker()
        self.lift_finger()
        self.place_finger()
        self.run_worker(4)
        self.write_audit_records()
        assert name in self.live_ids


TestDaemonModel = DaemonModel.TestCase
TestDaemonModel.settings = settings(max_examples=200, stateful_step_count=60)


@pytest.fixture
def model():
    return DaemonModel()


def test_finger_of_cancelled_request_is_not_given_to_queued_request(model):
    model.send_request()
    queued = model.send_request()
    model.place_finger()
    model.cancel_request()
    model.run_worker(3, ignores_lift=True)
    assert [(reply.job.request_id, reply.outcome.result.reason) for reply in model.audit_queue] == [
        ("request-1", "cancelled"),
        (queued, "timeout"),
    ]


def test_finger_of_request_cancelled_during_reload_is_not_given_to_queued_request(model):
    model.request_reload()
    model.send_request()
    model.send_request()
    model.place_finger()
    model.cancel_request()
    model.finish_maintenance()
    model.run_worker()
    assert (model.capture.name, model.capture.finger) == ("request-2", None)


def test_lift_before_due_press_gives_retry(model):
    model.configure("request", "doubtful")
    model.send_request()
    model.place_finger("doubtful")
    model.run_worker()
    model.request_reload()
    assert not model.capture.is_aborted
    model.lift_finger()
    model.place_finger()
    model.run_worker()
    assert [reply.outcome.result.reason for reply in model.audit_queue] == ["finger_moved"]


def test_request_takes_over_finger_that_continuous_mode_has_not_captured(model):
    model.configure("continuous", "on_request")
    model.advance_time(1)
    model.place_finger()
    name = model.send_request()
    model.run_worker(3)
    model.write_audit_records()
    assert model.live_ids == [name]


def test_request_does_not_take_over_finger_that_continuous_mode_has_captured(model):
    model.configure("continuous", "always")
    model.advance_time(1)
    model.place_finger()
    model.send_request()
    model.send_event(types.ContactCaptured(model.capture.effect.job.token))  # it crossed the interruption
    model.fail_capture(Reason.CANCELLED)
    assert model.state.contact.phase == "awaiting_lift"


def test_hung_scoring_in_continuous_mode_is_a_fault(model):
    model.configure("continuous", "on_request")
    model.advance_time(1)
    model.advance_time(1000)
    model.place_finger()
    model.run_worker(1)
    assert not model.audit_queue
    model.advance_time(SCORING_TIMEOUT_S)
    assert [reply.outcome.result.reason for reply in model.audit_queue] == ["internal_error"]


def test_hung_audit_write_withholds_verdict(model):
    name = model.send_request()
    model.place_finger()
    model.run_worker()
    model.advance_time(AUDIT_TIMEOUT_S)
    model.write_audit_records()
    assert (model.reply_counts[name], model.live_ids) == (1, [])
    assert (name, Reason.AUDIT_FAILED) in model.audited


def compute_delays(intervals_s, lockout_settings):
    """Return the delay after each spoof. Each interval starts at the end of the previous delay."""
    lockout, now, delays = Lockout(), 0, []
    for interval_s in intervals_s:
        now += interval_s
        lockout = lockout.add_spoof(now, lockout_settings)
        delays.append(lockout.get_remaining_s(now, lockout_settings))
        now = lockout.end_time
    return delays


def test_lockout_delay_doubles_up_to_maximum_and_decays():
    lockout_settings = LockoutSettings(after_spoofs=3, longest_delay_s=30)
    intervals_s = [1] * 7 + [3 * lockout_settings.forget_after_s, 3 * lockout_settings.forget_after_s]
    assert compute_delays(intervals_s, lockout_settings) == [0, 0, 5, 10, 20, 30, 30, 10, 0]


def test_pauses_of_two_minutes_do_not_evade_lockout():
    assert compute_delays([121, 2, 2, 2] * 2, LockoutSettings()) == [0, 0, 0, 0, 5, 10, 20, 40]


@given(st.lists(st.integers(0, 2000), max_size=2000), st.integers(0, 6))
def test_lockout_delay_is_bounded(intervals_s, after_spoofs):
    lockout_settings = LockoutSettings(after_spoofs=after_spoofs)
    max_delay_s = lockout_settings.longest_delay_s if after_spoofs else 0
    assert all(0 <= delay_s <= max_delay_s for delay_s in compute_delays(intervals_s, lockout_settings))
