"""Drive the setup page in headless Chromium. Set PAD_SCREENSHOTS to a directory to save screenshots."""

import os
import threading
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from playwright.sync_api import expect
from werkzeug.serving import make_server

from raspireader_pad.config import load_config
from raspireader_pad.service.captures import get_captures_directory
from raspireader_pad.setup.model_controller import ModelController
from raspireader_pad.setup.reader_controller import ReaderController
from raspireader_pad.setup.review import KeptCaptures
from raspireader_pad.setup.session import open_capture_session
from raspireader_pad.setup.web import Authenticator, create_app
from raspireader_pad.setup.web_controller import WebController

VIEWPORTS = {"phone": {"width": 360, "height": 740}, "laptop": {"width": 1366, "height": 768}}
TIMEOUT_MS = 90_000
expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def serve_page(config_file, directory, recipe=None):
    """Serve the page in this process, so that it uses the fake cameras. Yield a getter of the link."""
    config, authenticator = load_config(config_file), Authenticator(lambda token: None)
    models = ModelController(config, config_file, directory, recipe, "pi@reader.local")
    with closing(ReaderController(partial(open_capture_session, config))) as reader:
        controller = WebController(
            reader, models, KeptCaptures(get_captures_directory(config.state_dir)), directory
        )
        server = make_server("127.0.0.1", 0, create_app(controller, authenticator), threaded=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield lambda: f"http://localhost:{server.port}/#{authenticator.token}"
        finally:
            server.shutdown()
            models.job.cancel_training()


def check_layout(page, name):
    for device, size in VIEWPORTS.items():
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        if directory := os.environ.get("PAD_SCREENSHOTS"):
            page.screenshot(path=Path(directory) / f"{name}-{device}.png", full_page=True)


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def expect_confirmation(page, text):
    """Also wait for the controls to be enabled again. An error message fails at once."""
    message = page.locator("#confirmation:visible", has_text=text).or_(page.locator("#error-message:visible"))
    assert text in message.first.inner_text()
    expect(page.locator("#add-person")).to_be_enabled()


def save_plan(page, *, fingers, impressions, materials):
    page.get_by_text("Collection plan").click()
    page.get_by_label("Fingers").fill(str(fingers))
    page.get_by_label("Impressions").fill(str(impressions))
    page.get_by_label("Spoof materials").fill(materials)
    click_button(page, "Save the plan")
    expect_confirmation(page, "Saved the plan")
    page.get_by_text("Collection plan").click()
