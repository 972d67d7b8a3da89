"""Check the manual: its examples run, its commands and settings exist, and its links resolve."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.main import get_command

from raspireader_pad import Client
from raspireader_pad.cli import build_app
from raspireader_pad.config import load_config
from raspireader_pad.training.recipes import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
# Runs the program from this interpreter, and limits `train` to the members that fit quickly.
CLI_SHELL_FUNCTION = f"""
raspireader-pad() {{
    [ "$1" != train ] || set -- "$@" --recipe quick.toml
    $EXEC {shlex.quote(sys.executable)} -m raspireader_pad "$@"
}}
"""


def extract_code_blocks(page, *languages):
    code_blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.S | re.M)
    return [(language, text) for language, text in code_blocks if language in languages]


@pytest.mark.parametrize(
    ("page_path", "languages", "expected_pattern"),
    [
        ("README.md", ("sh", "python"), r"TEER.*\nlive\n$"),
        ("docs/integration.md", ("sh", "python"), r"^live .*(for the matcher|attack_detected)"),
        ("docs/replay.md", ("sh", "python"), r"  spoof  score.*\nlive 0\."),
        ("docs/data.md", ("python",), r"ann_1.png live \['processed'\]"),
        ("docs/evaluation.md", ("python",), r"^0.0\n$"),
        ("docs/simulator.md", ("python",), r"^$"),
        ("docs/press.md", ("python",), r"^\(3, 59\)"),
    ],
)
def test_examples_run_in_order(page_path, languages, expected_pattern, prints, tmp_path):
    for split in ("training", "testing"):
        shutil.copytree(prints / "Live", tmp_path / "prints" / split / "live")
        shutil.copytree(prints / "Fake", tmp_path / "prints" / split / "spoof")
    (tmp_path / "prints/live").mkdir()
    shutil.copy(min((prints / "Live").iterdir()), tmp_path / "prints/live/ann_1.png")
    (tmp_path / "quick.toml").write_text('members = ["shapes"]')
    output, python_source = "", ""
    with ExitStack() as stack:
        socket_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="pad-"))
        for language, text in extract_code_blocks(ROOT / page_path, *languages):
            text = text.replace("/tmp/pad", socket_directory)
            python_source += text * (language == "python")  # later blocks use the names of earlier ones
            command = (
                [sys.executable, "-c", python_source]
                if language == "python"
                else ["bash", "-ec", CLI_SHELL_FUNCTION + text]
            )
            if text.startswith("raspireader-pad serve"):
                daemon = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"EXEC": "exec"})
                stack.callback(stack.enter_context(daemon).terminate)
                with Client(f"ipc://{socket_directory}/request", connect_timeout=120) as client:
                    assert client.status().ready
            elif not text.startswith("tools/"):
                process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
                assert process.returncode == 0, f"{text}\n{process.stderr}"
                output += process.stdout
    assert re.search(expected_pattern, output, re.S), output


@parametrize_pages
def test_commands_and_options_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"(?:^|[` ])raspireader-pad ([a-z][^`#|>&\n]*)", text, re.M):
        arguments = line.removeprefix("raspireader-pad ").replace("[", "").replace("]", "").split()
        command = get_command(build_app([]))
        while hasattr(command, "commands") and arguments:
            command = command.commands[arguments.pop(0)]
        options = {name for parameter in command.params for name in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= options, line


@parametrize_pages
def test_toml_examples_are_valid(page, tmp_path):
    for _, text in extract_code_blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(text)
        load_settings = load_recipe if page.stem == "training" else load_config
        assert load_settings(tmp_path / "example.toml") is not None


@parametrize_pages
def test_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            }
