"""End-to-end tests from the real picamera2, through the daemon, to a client."""

import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.daemon import run_daemon
from support.reader import FakeReaderHardware, wait_until

from raspireader_pad import Detector, load_presentation
from raspireader_pad.config import CaptureSettings, Config
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.profile import reference_profile
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.simulation import simulate, touch
from raspireader_pad.training.pipeline import train_model
from raspireader_pad.training.recipes import Recipe

PROFILE = reference_profile(500)
TIMEOUT_S = 60


@pytest.fixture(scope="module")
def ftir_model(tmp_path_factory):
    """A model for a single-camera reader, with a press member."""
    directory = tmp_path_factory.mktemp("one-camera")
    profile = replace(PROFILE, views={"ftir": PROFILE.views["ftir"]})
    for subject in range(5):
        for impression, material in enumerate([None] * 4 + ["playdoh", "paper"]):
            presentation = simulate(
                3, subject=subject, impression=impression, material=material, profile=profile, press=True
            )
            save_presentation(presentation, directory / "data" / f"{subject}_{impression}")
    train_model(
        find_labelled_samples(directory / "data"),
        directory / "model",
        Recipe(members=("texture",)),
        recipe_name="texture",
        seed=0,
    )
    return directory / "model"


@pytest.fixture
def kiosk_factory(exit_stack):
    def start_kiosk(model, keep="none", **options):
        hardware = exit_stack.enter_context(FakeReaderHardware(**options))
        state_directory = exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="pad-"))
        hardware.state_directory = Path(state_directory)
        write_profile(get_profile_path(state_directory), hardware.profile)
        config = Config(
            model=str(model),
            state_dir=state_directory,
            endpoint=f"ipc://{state_directory}/request",
            events=f"ipc://{state_directory}/events",
            allow_simulated=True,
            captures=CaptureSettings(keep=keep),
            accept_model=Detector(model).model.digest,
        )
        return hardware, exit_stack.enter_context(run_daemon(config))

    return start_kiosk


def select_live_finger(model, **options):
    """Return the lowest-scoring live finger, because the briefly trained test models reject some."""
    detector = Detector(model)

    def compute_score(subject):
        return detector.judge(simulate(7, subject=subject, profile=PROFILE, **options)).score

    return touch(7, subject=min(range(4), key=compute_score))


@pytest.mark.parametrize("arrangement", ["simultaneous", "multiplexer"])
def test_two_cameras_distinguish_live_finger_from_spoof(kiosk_factory, model_dir, arrangement):
    hardware, client = kiosk_factory(model_dir, arrangement=arrangement)
    hardware.queue_fingers(select_live_finger(model_dir), touch(7, subject=1, material="playdoh"))
    live, spoof = (client.verify(timeout=TIMEOUT_S) for _ in range(2))
    assert (live.verdict, spoof.verdict, client.status().reader) == ("live", "spoof", "picamera")
    assert live.image and not spoof.image


def test_saved_capture_reproduces_scores(kiosk_factory, model_dir):
    hardware, client = kiosk_factory(model_dir, keep="rejected")
    hardware.queue_fingers(touch(7, subject=1, material="playdoh"))
    result = client.verify(timeout=TIMEOUT_S)
    wait_until(lambda: list(hardware.state_directory.glob("captures/*-spoof")))
    (capture_directory,) = hardware.state_directory.glob("captures/*-spoof")
    assert Detector(model_dir).judge(load_presentation(capture_directory)).scores == result.scores


def test_single_camera_scores_touch_and_press(kiosk_factory, ftir_model):
    hardware, client = kiosk_factory(ftir_model, views=("ftir",), frame_rate=20)
    finger = select_live_finger(ftir_model, press=True)

    def verify_with_retries(finger, press):
        """Repeat on `retry`, as a kiosk does, because a loaded machine drops frames."""
        for _ in range(5):
            hardware.queue_fingers(finger)
            if (result := client.verify(timeout=TIMEOUT_S, press=press)).verdict != "retry":
                break
        return result

    touched, pressed = verify_with_retries(finger, press=False), verify_with_retries(finger, press=True)
    assert hardware.hints[-4:] == ["place", "hold_still", "press_harder", "lift"]
    assert (touched.verdict, pressed.verdict) == ("live", "live"), pressed
    assert pressed.scores.keys() > touched.scores.keys()
    assert verify_with_retries(touch(7, subject=1, material="playdoh"), press=True).verdict == "spoof"


def test_status_responds_while_camera_blocks_and_service_recovers(kiosk_factory, model_dir, exit_stack):
    hardware, client = kiosk_factory(model_dir)
    hardware.cameras["ftir"].stalled = True
    hardware.cameras["ftir"].responsive.clear()  # stopping the camera blocks too
    exit_stack.callback(hardware.cameras["ftir"].responsive.set)
    assert client.verify(timeout=TIMEOUT_S).reason == "camera_lost"
    status = client.status()
    assert not status.ready and "the ftir camera" in status.detail and not hardware.lights_on
    assert client.verify(timeout=0.5).verdict == "fault"
    hardware.cameras["ftir"].stalled = False
    hardware.cameras["ftir"].responsive.set()
    wait_until(lambda: client.status().ready)
    hardware.queue_fingers(touch(7, subject=1, material="playdoh"))
    assert client.verify(timeout=TIMEOUT_S).verdict == "spoof"
