import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from support.page import TIMEOUT_MS, VIEWPORTS
from typer.testing import CliRunner

from raspireader_pad.cli import build_app
from raspireader_pad.setup import doctor


@pytest.fixture(scope="session")
def in_process_cli():
    """Runs a command in this process, so that it uses the fake cameras. Exceptions propagate."""

    def invoke_command(*arguments, input=None):
        argv = list(map(str, arguments))
        result = CliRunner().invoke(build_app(argv), argv, input=input, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return invoke_command


@pytest.fixture
def config_file():
    """A configuration with a private state directory and sockets. `tmp_path` is too long for a socket."""
    directory = Path(tempfile.mkdtemp(prefix="pad"))
    (directory / "state").mkdir()
    path = directory / "config.toml"
    path.write_text(
        f'state_dir = "{directory}/state"\n'
        f'endpoint = "ipc://{directory}/request"\n'
        f'events = "ipc://{directory}/events"\n'
    )
    yield path
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium")
    assert executable_path, "these tests need Debian's chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def page(browser):
    with closing(browser.new_context(viewport=VIEWPORTS["laptop"])) as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        assert not errors


@pytest.fixture
def stubbed_library_check(monkeypatch):
    """Replaces doctor's library check, which is slow and is tested separately."""
    monkeypatch.setattr(doctor, "check_libraries", lambda module_names: doctor.CheckResult("ok", "stubbed"))
