"""Programs outside the package that use the daemon: examples/, and short seeded runs of tools/checks/."""

import subprocess
import sys
from pathlib import Path

from scripted_daemon import FINGERS
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS

from raspireader_pad import Detector
from raspireader_pad.readers.base import Reader

ROOT = Path(__file__).parents[2]


def run_command(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, timeout=600, check=False)


def run_check_script(file_name, *arguments):
    """Run a script in tools/checks, assert that it succeeds, and return its standard output."""
    process = run_command(sys.executable, ROOT / "tools/checks" / file_name, *arguments)
    assert process.returncode == 0, (process.stdout + process.stderr).decode()
    return process.stdout.decode()


class SequenceReader(Reader):
    """Returns the given presentations in order, one per request."""

    name = "sequence"

    def __init__(self, presentations):
        self.presentations = iter(presentations)

    def capture_presentation(self, request):
        return next(self.presentations)


def test_c_kiosk_outputs_only_accepted_live_image(start_tiny_daemon, endpoint, tiny_models, tmp_path):
    executable = tmp_path / "kiosk"
    libraries = ["-lzmq", "-ljansson", "-lcrypto"]
    build = run_command("cc", "-Wall", "-Werror", ROOT / "examples/kiosk.c", "-o", executable, *libraries)
    assert build.returncode == 0, build.stderr
    live_finger, spoof_finger = FINGERS[LIVE_FINGERS[0]], FINGERS[SPOOF_FINGERS[0]]
    start_tiny_daemon(SequenceReader([live_finger, spoof_finger, live_finger]))
    live_run, spoof_run = (
        run_command(executable, 'txn "1"', endpoint, "--allow-simulated") for _ in range(2)
    )
    assert (live_run.returncode, live_run.stdout) == (0, Detector(tiny_models[0]).judge(live_finger).image)
    simulated_run = run_command(executable, "txn", endpoint)
    for process, expected_error in (spoof_run, b"attack_detected"), (simulated_run, b"simulated"):
        assert (process.returncode, process.stdout, expected_error in process.stderr) == (1, b"", True)


def test_soak_check_passes():
    assert "no wrong, crossed or missing reply" in run_check_script("soak.py", "--requests", "800")


def test_crash_recovery_check_passes():
    mount_command = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/mnt"]
    can_mount = run_command(*mount_command).returncode == 0
    output = run_check_script("crash_recovery.py", "--kills", "6", *([] if can_mount else ["--no-full-disk"]))
    assert output.count("ok:") == 2 + can_mount


def test_camera_soak_check_passes():
    assert "ok:" in run_check_script("camera_soak.py", "--contacts", "2", "--actions", "kill")


def test_fuzz_check_passes():
    assert run_check_script("fuzz.py", "--cases", "120").count("ok:") == 3
