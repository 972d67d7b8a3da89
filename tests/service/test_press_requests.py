import threading
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs
from support.reader import wait_until

from raspireader_pad import Client, Detector
from raspireader_pad.errors import ModelError, UnscorableError
from raspireader_pad.readers.base import Reader
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.scoring.store import ModelStore
from raspireader_pad.simulation import simulate
from raspireader_pad.verdict import Reason


class PressReaderStub(Reader):
    """Returns `presentation`, with its clip only if a press is requested, and records each request.

    If `press_failure` is an exception, a press request raises it; if "touch", the clip is omitted.
    """

    name = "stub"

    def __init__(self, presentation, press_failure=None):
        self.presentation, self.press_failure, self.requests = presentation, press_failure, []

    def capture_presentation(self, request):
        self.requests.append((request.press, request.same_finger))
        if request.press and isinstance(self.press_failure, Exception):
            raise self.press_failure
        if request.press and not self.press_failure:
            return self.presentation
        return replace(self.presentation, press=None)


@pytest.fixture(scope="module")
def detector():
    return Detector("demo")


@pytest.fixture(scope="module")
def press_presentation(detector):
    return simulate(1000, subject=0, profile=detector.model.manifest.profile, press=True)


def write_demo_with_threshold(threshold, directory):
    model = Model.read(locate_model("demo"))
    replace(model, manifest=structs.replace(model.manifest, threshold=threshold)).write(directory)
    return str(directory)


@pytest.fixture(scope="module")
def borderline_model(detector, press_presentation, tmp_path_factory):
    """The demo model, with its threshold just above the score of this finger's stills."""
    still_result = detector.judge(replace(press_presentation, press=None))
    return write_demo_with_threshold(still_result.score + 0.001, tmp_path_factory.mktemp("borderline"))


def test_touch_far_from_threshold_needs_no_press(
    start_with_reader, connect_socket, press_presentation, tmp_path
):
    reader = PressReaderStub(press_presentation)
    start_with_reader(
        reader, model=write_demo_with_threshold(0.99, tmp_path / "permissive"), press="doubtful"
    )
    assert (connect_socket().fetch_reply()["verdict"], reader.requests) == ("live", [(False, False)])


@pytest.mark.parametrize(
    ("policy", "press", "expects_press"),
    [("on_request", False, False), ("on_request", True, True), ("always", False, True)],
)
def test_press_is_scored_when_policy_or_request_requires_it(
    start_with_reader, endpoint, detector, press_presentation, policy, press, expects_press
):
    reader = PressReaderStub(press_presentation)
    start_with_reader(reader, model="demo", press=policy)
    with Client(endpoint, allow_simulated=True, connect_timeout=60) as client:
        result = client.verify(60, press=press)
    assert reader.requests == [(expects_press, False)]
    assert ("press" in result.scores) == expects_press
    captured = press_presentation if expects_press else replace(press_presentation, press=None)
    assert result.score == detector.judge(captured).score


def test_lift_hint_waits_for_the_follow_up_press(start_daemon, endpoint, borderline_model):
    start_daemon(model=borderline_model, press="doubtful")
    hints = []
    with Client(endpoint, allow_simulated=True, connect_timeout=60) as client:
        result = client.verify(60, on_guidance=lambda guidance: hints.append(guidance.hint))
    assert (hints, "press" in result.scores) == (["place", "press_harder", "lift"], True)


def test_press_field_requests_a_press(start_with_reader, connect_socket, press_presentation):
    reader = PressReaderStub(press_presentation)
    start_with_reader(reader, model="demo")
    assert "press" in connect_socket().fetch_reply(press=True)["scores"]
    assert reader.requests == [(True, False)]


@pytest.mark.parametrize("change", ["reload", "model switch"])
def test_change_during_due_press_does_not_interrupt_it(
    start_with_reader, connect_socket, press_presentation, borderline_model, state_dir, change
):
    is_pressing, press_finished = threading.Event(), threading.Event()

    class SlowPressReader(PressReaderStub):
        is_camera = True

        def capture_presentation(self, request):
            if request.press:
                is_pressing.set()
                assert press_finished.wait(60)
                request.wait_interruptibly(0)
            return super().capture_presentation(request)

    reader, store = SlowPressReader(press_presentation), ModelStore(state_dir)
    store.install(Path(borderline_model), lambda directory: None)
    daemon = start_with_reader(reader, model=None, press="doubtful")
    client = connect_socket()
    client.send_request()
    assert is_pressing.wait(60)
    if change == "reload":
        daemon.reload_requested = True
        wait_until(lambda: daemon._state.maintenance_count)
    else:
        client.wait_for_status(model=store.install(locate_model("demo"), lambda directory: None))
    press_finished.set()
    assert "press" in client.receive_reply()["scores"]
    assert reader.requests == [(False, False), (True, True)]


def test_doubtful_touch_escalates_to_press_of_same_finger(
    start_with_reader, connect_socket, press_presentation, borderline_model
):
    reader = PressReaderStub(press_presentation)
    start_with_reader(reader, model=borderline_model, press="doubtful")
    expected_scores = Detector(borderline_model).judge(press_presentation).scores
    assert connect_socket().fetch_reply()["scores"] == expected_scores
    assert reader.requests == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("press_failure", "expected_reason"),
    [(UnscorableError(Reason.FINGER_MOVED, "lifted"), "finger_moved"), ("touch", "wrong_input")],
)
@pytest.mark.parametrize("policy", ["doubtful", "always"])
def test_missing_press_gives_no_score(
    start_with_reader,
    connect_socket,
    press_presentation,
    borderline_model,
    policy,
    press_failure,
    expected_reason,
):
    # Without the clip, the presentation would be accepted.
    assert Detector(borderline_model).judge(replace(press_presentation, press=None))
    start_with_reader(
        PressReaderStub(press_presentation, press_failure), model=borderline_model, press=policy
    )
    reply = connect_socket().fetch_reply()
    assert (reply["reason"], reply["score"]) == (expected_reason, None)


def test_model_without_press_member_never_falls_back_to_touch(
    start_tiny_daemon, connect_socket, press_presentation
):
    reader = PressReaderStub(press_presentation)
    for policy in "always", "doubtful":
        with pytest.raises(ModelError, match="press member"):
            start_tiny_daemon(reader, press=policy)
    start_tiny_daemon(reader)
    reply = connect_socket().fetch_reply(mode="press")
    assert (reply["verdict"], reply["reason"], reader.requests) == ("fault", "wrong_input", [])
