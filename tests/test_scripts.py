"""The shell scripts stop early, with one clear message, on a system that they cannot use."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def link_commands(directory, *names):
    directory.mkdir()
    for name in names:
        (directory / name).symlink_to(shutil.which(name))
    return directory


def run_script(path, command_directory, *arguments):
    command = [shutil.which("bash"), path, *arguments]
    return subprocess.run(command, env={"PATH": str(command_directory)}, capture_output=True, text=True)


def test_demo_without_python_says_what_to_install(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    for name in "pyproject.toml", ".python-version":
        shutil.copy(ROOT / name, tmp_path)
    process = run_script(
        tmp_path / "tools/demo", link_commands(tmp_path / "bin", "dirname", "cat", "sha256sum")
    )
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert "install Python 3.14" in line


@pytest.mark.parametrize("command", [["install"], ["bundle", "output"]])
def test_bookworm_is_refused_before_any_change(command, tmp_path):
    deploy = shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    with (deploy / "common.sh").open("a") as script:
        script.write("get_system_id() { echo bookworm/arm64; }\n")
    # With only these commands on PATH, any attempt at a change would add a line of error.
    process = run_script(
        deploy / command[0], link_commands(tmp_path / "bin", "dirname", "realpath"), *command[1:]
    )
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert "Upgrade to 64-bit Raspberry Pi OS Trixie" in line
