"""Both example kiosks, through the daemon and the demo model, with a real matcher."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue

import pytest
from playwright.sync_api import expect, sync_playwright
from support.reader import wait_until

from raspireader_pad.errors import UnscorableError
from raspireader_pad.readers.base import VirtualReader
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.service import resources
from raspireader_pad.simulation import simulate
from raspireader_pad.verdict import Reason

pytest.importorskip("nbis")
EXAMPLES = Path(__file__).parents[2] / "examples"
TIMEOUT_MS = 90_000
SMEAR = UnscorableError(Reason.SMEARED_FINGER, "the ridges are smeared")
CAMERA_FAULT = UnscorableError(Reason.CAMERA_LOST, "the <b>camera</b> is missing")


@cache
def render_finger(subject=0, impression=0, material=None):
    profile = Model.read(locate_model("demo")).manifest.profile
    return simulate(1000, subject=subject, impression=impression, material=material, profile=profile)


class QueueReader(VirtualReader):
    """Waits for each presentation or error that the test queues."""

    name = "queue"

    def __init__(self):
        super().__init__(delay_s=0)
        self._items = SimpleQueue()

    def queue_items(self, *items):
        for item in items:
            self._items.put(item)

    def _produce_presentation(self, request):
        while True:
            request.wait_interruptibly(0)
            try:
                item = self._items.get(timeout=0.02)
            except Empty:
                continue
            if isinstance(item, Exception):
                raise item
            return item


@pytest.fixture
def reader():
    return QueueReader()


@pytest.fixture
def daemon(run_daemon, reader, monkeypatch):
    """A running daemon, with a `close` method attached that also unbinds its sockets."""
    monkeypatch.setattr(resources, "create_reader", lambda *_: reader)
    with ExitStack() as stack:
        daemon = stack.enter_context(run_daemon(model="demo"))
        daemon.close = stack.close
        yield daemon


@pytest.fixture
def kiosk_options(daemon, endpoint, tmp_path):
    return ["--endpoint", endpoint, "--gallery", str(tmp_path / "gallery"), "--allow-simulated"]


@pytest.fixture
def run_door(reader, kiosk_options):
    """A function that queues `items`, runs kiosk.py, checks its exit status and returns its output."""

    def run_door(arguments, items, status):
        reader.queue_items(*items)
        command = [sys.executable, EXAMPLES / "kiosk.py", *arguments, *kiosk_options]
        process = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert (process.returncode, "Traceback" in process.stderr) == (status, False), process
        return process.stdout + process.stderr

    return run_door


def test_python_kiosk_enrols_and_admits_only_that_live_finger(run_door, tmp_path):
    touches = [render_finger(impression=index) for index in range(3)]
    assert "do not match" in run_door(["enrol", "ann"], [*touches[:2], render_finger(1)], 1)
    assert "name must be" in run_door(["enrol", "../ann"], [], 1)
    output = run_door(["enrol", "ann"], [touches[0], SMEAR, *touches[1:]], 0)
    assert output.count("Place your finger") == 4 and output.count("Done. Lift") == 3
    [entry] = (tmp_path / "gallery").iterdir()
    assert (entry.stat().st_mode & 0o777, len(json.loads(entry.read_text())["templates"])) == (0o600, 3)
    assert "already enrolled" in run_door(["enrol", "ann"], [], 1)

    marker = tmp_path / "unlocked"
    arguments = ["verify", "--unlock", shlex.join(["touch", str(marker)])]
    for items, expected_text in (
        ([render_finger(1)], "not enrolled"),
        ([render_finger(material="gelatin")], "not accepted"),
        ([SMEAR] * 3, "closed: the ridges are smeared"),
        ([CAMERA_FAULT], "technician"),
    ):
        assert expected_text in run_door(arguments, items, 1)
    assert not marker.exists()
    (tmp_path / "gallery/corrupt.json").write_text("{")
    assert "open: ann" in run_door(arguments, [render_finger(impression=3)], 0)
    assert marker.exists()


def test_python_kiosk_keeps_running_after_a_refusal(reader, kiosk_options):
    reader.queue_items(render_finger(material="gelatin"), render_finger())
    command = [sys.executable, EXAMPLES / "kiosk.py", "run", *kiosk_options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        refusals = (line.strip() for line in process.stdout if line.startswith("closed"))
        lines = next(refusals), next(refusals)
        process.terminate()
    assert lines == ("closed: the finger was not accepted", "closed: the finger is not enrolled")


@pytest.fixture
def start_server(exit_stack):
    """A function that starts the browser kiosk and returns its URL."""

    def start_server(*options):
        directory = EXAMPLES / "browser_kiosk"
        assert (directory / "node_modules").exists(), f"run npm install in {directory}, as tools/test does"
        command = ["node", directory / "server.js", "--port", "0", "--python", sys.executable, *options]
        process = exit_stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        exit_stack.callback(process.terminate)
        return process.stdout.readline().strip()

    return start_server


@pytest.fixture
def page():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(viewport={"width": 480, "height": 640}), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def test_browser_kiosk_shows_guidance_enrols_and_verifies(page, start_server, kiosk_options, reader, daemon):
    url = start_server(*kiosk_options, "--allow-enrolment")
    page.goto(url)
    prompt, note = page.locator("#prompt"), page.locator("#note")

    def verify_finger(*items):
        page.get_by_role("button", name="Verify").click()
        expect(prompt).to_have_text("Place your finger on the glass")
        reader.queue_items(*items)

    page.get_by_label("Name").fill("Zoë")
    page.get_by_role("button", name="Enrol").click()
    for index in range(3):
        expect(note).to_have_text(f"Touch {index + 1} of 3")
        expect(prompt).to_have_text("Place your finger on the glass")
        reader.queue_items(render_finger(impression=index))
    expect(prompt).to_have_text("Enrolled Zoë")

    verify_finger()
    page.get_by_role("button", name="Cancel").click()
    expect(prompt).to_have_text("Cancelled")
    wait_until(lambda: daemon.get_status().pending == 0)
    verify_finger(SMEAR, render_finger(impression=3))
    expect(prompt).to_have_text("Welcome, Zoë")
    if directory := os.environ.get("PAD_SCREENSHOTS"):
        page.screenshot(path=Path(directory) / "browser-kiosk.png")
    for item, expected_prompt, expected_note in (
        (render_finger(1), "Refused", "the finger is not enrolled"),
        (render_finger(material="gelatin"), "Refused", "the finger was not accepted"),
        (CAMERA_FAULT, "Out of order", CAMERA_FAULT.detail),
    ):
        verify_finger(item)
        expect(note).to_have_text(expected_note)
        expect(prompt).to_have_text(expected_prompt)
    assert page.request.post(f"{url}enrol?name=bob").status == 403  # it has no Origin header

    verify_finger()
    daemon.close()
    expect(page.get_by_role("button", name="Verify")).to_be_enabled()
    page.get_by_role("button", name="Verify").click()
    expect(note).to_contain_text("cannot connect to the daemon")
    expect(prompt).to_have_text("Out of order")


def test_browser_kiosk_refuses_enrolment_and_simulation_by_default(page, start_server, kiosk_options, reader):
    page.goto(start_server(*kiosk_options[:-1]))
    page.get_by_label("Name").fill("ann")
    page.get_by_role("button", name="Enrol").click()
    expect(page.locator("#note")).to_contain_text("--allow-enrolment")
    reader.queue_items(render_finger())
    page.get_by_role("button", name="Verify").click()
    expect(page.locator("#note")).to_have_text("the verdict is simulated")
