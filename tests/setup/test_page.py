"""The setup page in headless Chromium."""

import http.client
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from support.page import VIEWPORTS, check_layout, click_button, expect_confirmation, save_plan, serve_page
from support.reader import FakeReaderHardware

from raspireader_pad import Detector
from raspireader_pad.config import load_config
from raspireader_pad.datasets.finding import find_labelled_samples
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.readers.simulated import SimulatedReader
from raspireader_pad.simulation import touch


@pytest.fixture
def setup_process(config_file, model_dir, tmp_path):
    """The `setup` command on the simulated reader. The directory name tests that markup is escaped."""
    options = ["--config", config_file, "--reader", "simulated", "--model", model_dir, "--port", "0"]
    directory = tmp_path / "<b>captures"
    command = [sys.executable, "-m", "raspireader_pad", "setup", *options, "--collection", directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output_lines = [process.stdout.readline() for _ in range(4)]
            process.link, process.directory = output_lines[3].strip(), directory
            process.port = urlsplit(process.link).port
            assert f"ssh -N -L {process.port}:127.0.0.1:{process.port} " in output_lines[1]
            yield process
        finally:
            process.terminate()


def test_preview_verdict_and_collection_on_the_simulated_reader(page, setup_process, model_dir):
    page.goto(setup_process.link)
    expect(page.locator("#guidance")).to_have_text("Good contact.")
    expect(page.locator("#views img")).to_have_count(2)
    expect(page.locator("#simulation-warning")).to_be_visible()
    assert "#" not in page.url

    page.set_viewport_size(VIEWPORTS["phone"])
    click_button(page, "6 Test")
    click_button(page, "Get a verdict")
    detector = Detector(model_dir)
    reference_reader = SimulatedReader(detector.model.manifest.profile)
    result = detector.judge(reference_reader.capture_presentation(CaptureRequest()))
    expected_pattern = rf"^{result.verdict}Score {result.score:.3f}.*threshold.*Simulated"
    expect(page.locator(".verdict")).to_contain_text(re.compile(expected_pattern))
    expect(page.locator(".verdict")).to_be_in_viewport(ratio=1)
    expect(page.locator(".overlay-images img").last).not_to_have_js_property("naturalWidth", 0)
    click_button(page, "Get a verdict")  # the reader alternates between live fingers and spoofs
    expect(page.locator(".verdict.spoof")).to_contain_text(re.compile("mostly from|vetoed by"))
    assert page.locator("#test-result meter").first.evaluate("meter => meter.value > meter.high")
    weights = page.locator("#test-result td:nth-child(2)").all_inner_texts()
    assert sum(float(weight.removesuffix("%")) for weight in weights) == pytest.approx(100, abs=0.5)
    check_layout(page, "test")
    assert not setup_process.directory.exists()

    click_button(page, "3 Collect")
    expect(page.locator("#collection-directory")).to_have_text(str(setup_process.directory))
    page.get_by_text("Collection plan").click()
    page.get_by_label("Fingers").fill("1")
    page.get_by_label("Spoof materials").fill("a/b")
    click_button(page, "Save the plan")
    expect(page.get_by_role("alert")).to_contain_text("Invalid material name")
    page.get_by_label("Spoof materials").fill("Gelatin, paper")
    click_button(page, "Save the plan")
    expect_confirmation(page, "Saved the plan")
    page.get_by_role("button", name="New person").dblclick(delay=200)
    click_button(page, "Capture")
    expect_confirmation(page, "Saved: live right index finger.")
    expect(page.locator("#next-step")).to_have_text("Next: gelatin spoof")
    expect(page.locator("#collection-statistics")).to_contain_text("needs 35 more people")
    check_layout(page, "collect")

    page.reload()
    expect(page.locator("#person-select option")).to_have_count(2)
    page.get_by_label("Person", exact=True).select_option(index=1)
    page.get_by_role("button", name="Skip").dblclick()
    expect(page.locator("#step-count")).to_have_text("2 of 6 captured, 2 skipped")
    page.get_by_role("button", name="Undo last").dblclick(delay=200)
    expect_confirmation(page, "Undid the skip of the gelatin spoof.")
    expect(page.locator("#step-count")).to_have_text("2 of 6 captured")
    page.get_by_role("button", name="Skip").press("Enter")
    expect_confirmation(page, "Skipped: gelatin spoof.")
    expect(page.get_by_role("button", name="Skip")).to_be_focused()
    click_button(page, "Capture")
    expect(page.locator("#next-step")).to_have_text("Finished, with steps skipped")
    click_button(page, "Undo last")
    expect_confirmation(page, "Undid capture 2 of the paper spoof.")
    samples = find_labelled_samples(setup_process.directory)
    assert [sample.meta.material for sample in samples] == [None, None, "paper"]
    click_button(page, "Erase person")
    expect_confirmation(page, "Erased p-")
    assert not list(setup_process.directory.rglob("*.png"))

    page.set_viewport_size(VIEWPORTS["phone"])
    page.get_by_text("Collection plan").click()
    page.get_by_role("button", name="Save the plan").scroll_into_view_if_needed()
    setup_process.send_signal(signal.SIGINT)
    assert setup_process.wait(60) == 0
    expect(page.get_by_role("alert")).to_contain_text("Cannot connect")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)


def test_simulated_reader_rehearses_exposure_focus_and_geometry(page, setup_process, config_file):
    page.goto(setup_process.link)
    page.get_by_label("Direct exposure").fill("9")
    page.get_by_label("FTIR exposure").fill("1")
    page.get_by_label("FTIR exposure").press("Enter")
    expect_confirmation(page, "Saved: FTIR exposure 1 ms.")
    expect(page.get_by_label("FTIR exposure")).to_be_focused()
    expect(page.get_by_label("Direct exposure")).to_have_value("9")
    expect(page.locator("output.exposure").last).to_have_text("too dark")
    click_button(page, "Expose automatically")
    expect(page.locator("output.exposure")).to_have_text(["good", "good"])
    click_button(page, "Focus automatically")
    expect_confirmation(page, "Saved the focus")

    click_button(page, "2 Geometry")
    click_button(page, "Measure and save")
    expect(page.locator("#geometry-result")).to_contain_text(re.compile(r"views agree to 0\.\d\d px"))
    check_layout(page, "rehearsal")
    click_button(page, "1 Cameras")
    click_button(page, "Swap the two cameras")
    expect_confirmation(page, "Swapped")
    click_button(page, "2 Geometry")
    expect(page.locator("#geometry-result")).to_contain_text("Not measured")
    expect(page.locator("#geometry-result table")).to_be_hidden()
    assert not get_profile_path(load_config(config_file).state_dir).exists()


def test_link_is_single_use_and_foreign_requests_are_rejected(browser, page, setup_process):
    page.goto(setup_process.link)
    expect(page.locator("#views img")).to_have_count(2)
    auth_headers = {"Authorization": f"Bearer {page.evaluate('sessionStorage.sessionKey')}"}

    def send_request(method, path, headers, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", setup_process.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            return connection.getresponse()

    assert send_request("GET", "/api/views", auth_headers).headers["Cache-Control"] == "no-store"
    tunnel_headers = auth_headers | {"Host": "localhost:9000"}
    assert send_request("GET", "/api/reader", tunnel_headers).status == 200
    assert send_request("GET", "/api/views", {}).status == 401
    assert send_request("POST", "/api/people", {"Authorization": "Bearer é"}).status == 401
    for foreign_headers in (
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": f"a.example:{setup_process.port}"},
    ):
        assert send_request("POST", "/api/people", auth_headers | foreign_headers).status == 403
    assert send_request("POST", "/api/plan", auth_headers, "[").status == 409
    assert send_request("POST", "/session", {}, " " * 5000).status == 413
    assert not setup_process.directory.exists()
    listener_entry = f"0100007F:{setup_process.port:04X} 00000000:0000 0A"  # bound to 127.0.0.1 only
    assert listener_entry in Path("/proc/net/tcp").read_text()

    with closing(browser.new_page()) as second_page:
        second_page.goto(setup_process.link)
        expect(second_page.get_by_role("alert")).to_contain_text("has been used")
        expect(second_page.locator("main")).to_be_hidden()
        second_page.goto([setup_process.stdout.readline() for _ in range(2)][1].strip())
        expect(second_page.locator("#views img")).to_have_count(2)
    expect(page.get_by_role("alert")).to_contain_text("not signed in")


def test_port_in_use_error_names_the_port_option(cli, config_file):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = cli("setup", "--config", config_file, "--reader", "simulated", "--port", port, status=1)
    assert "--port" in process.stderr


def test_capture_ends_with_its_page(page, config_file, tmp_path):
    directory = tmp_path / "captures"

    def start_spoof_capture():
        hardware.lift_finger()
        click_button(page, "Capture")
        expect(page.locator("#task-prompt")).to_have_text("Gelatin spoof: place.")

    with FakeReaderHardware() as hardware:
        write_profile(get_profile_path(load_config(config_file).state_dir), hardware.profile)
        with serve_page(config_file, directory) as get_link:
            page.goto(get_link())
            click_button(page, "3 Collect")
            save_plan(page, fingers=1, impressions=1, materials="gelatin")
            click_button(page, "New person")
            click_button(page, "Skip")

            # The finger arrives before the server can know of the disconnection.
            start_spoof_capture()
            page.context.set_offline(True)
            expect(page.locator("#error-message")).to_contain_text("the connection dropped")
            hardware.place_finger(touch(8, subject=0))
            page.context.set_offline(False)
            expect(page.locator("#confirmation")).to_contain_text(re.compile("Not saved.*disconnected"))

            start_spoof_capture()
            check_layout(page, "waiting")
            with page.expect_popup() as popup:  # like a duplicated tab, it inherits the session
                page.evaluate("window.open('/')")
            second_page = popup.value
            expect(second_page.locator("#task-prompt")).to_contain_text(re.compile("Gelatin.*another page"))
            click_button(second_page, "Cancel")
            expect_confirmation(page, "it was cancelled")

            start_spoof_capture()
            second_page.goto(get_link())
            expect(second_page.locator("#confirmation")).to_contain_text("a new link replaced its page")
            expect(page.locator("main")).to_be_hidden()
    assert not list(directory.rglob("meta.json"))


def test_train_step_without_the_extra_shows_the_commands(page, config_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with FakeReaderHardware(), serve_page(config_file, tmp_path / "my captures") as get_link:
        page.goto(get_link())
        click_button(page, "4 Train")
        expect(page.locator("#workstation-instructions")).to_contain_text("train './my captures' --out")
        expect(page.get_by_role("button", name="Start training")).to_be_hidden()
        check_layout(page, "workstation")
