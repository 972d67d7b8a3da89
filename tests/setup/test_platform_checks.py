"""Swap protection, and the `doctor` checks of swap and processing."""

import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.reader import FakeReaderHardware

from raspireader_pad import cli as program
from raspireader_pad import memory_lock
from raspireader_pad.config import load_config
from raspireader_pad.readers.camera import Camera
from raspireader_pad.setup.platform_checks import check_processing, check_swap

ROOT = Path(__file__).parents[2]
# The limit is reported as unlimited, because a test may not be allowed to raise it.
LOCK_SCRIPT = """
import resource, runpy, sys
module = runpy.run_path(sys.argv[1])
resource.getrlimit = lambda _: (resource.RLIM_INFINITY,) * 2
module["lock_memory"]()
frame = bytearray(1 << 20)
print(open("/proc/self/status").read())
"""


@pytest.mark.parametrize(
    ("has_swap", "locked_kb", "swap_max", "status"),
    [
        (False, 0, None, "ok"),
        (True, None, None, "warn"),
        (True, 0, None, "fail"),
        (True, 0, "max", "fail"),
        (True, 0, "0", "ok"),
        (True, 812_000, None, "ok"),
    ],
)
def test_swap_check_follows_the_running_service(tmp_path, has_swap, locked_kb, swap_max, status):
    cgroup = "sys/fs/cgroup/system.slice/raspireader-pad.service"
    files = {
        "proc/swaps": "Filename Type Size Used Priority\n"
        + "/dev/zram0 partition 2097148 0 100\n" * has_swap,
        f"{cgroup}/cgroup.procs": None if locked_kb is None else "42\n",
        f"{cgroup}/memory.swap.max": swap_max,
        "proc/42/status": f"Name:\traspireader-pad\nVmLck:\t{locked_kb or 0:8} kB\nVmPin:\t       4 kB\n",
    }
    for name, content in files.items():
        if content is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
    assert check_swap(tmp_path).status == status


def test_memory_is_locked_where_the_limit_allows():
    process = subprocess.run(
        [sys.executable, "-IS", "-c", LOCK_SCRIPT, memory_lock.__file__], capture_output=True, text=True
    )
    if "mlockall failed" in process.stderr:
        pytest.skip("RLIMIT_MEMLOCK is too low here")
    assert int(re.search(r"VmLck:\s*(\d+)", process.stdout)[1]) > 1024


def test_serve_locks_its_memory_and_the_unit_allows_it(monkeypatch):
    calls = []
    monkeypatch.setattr(memory_lock, "lock_memory", lambda: calls.append("lock_memory"))
    monkeypatch.setattr(program.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["raspireader-pad", "serve", "--help"])
    with pytest.raises(SystemExit):
        program.main()
    assert calls == ["lock_memory"]
    assert "\nLimitMEMLOCK=infinity\n" in (ROOT / "systemd/raspireader-pad.service").read_text()


def test_finite_limit_prevents_locking_and_opening_a_camera_warns(monkeypatch, caplog):
    def refuse_limit(*_):
        raise ValueError("not allowed to raise maximum limit")

    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    monkeypatch.setattr(resource, "setrlimit", refuse_limit)
    with pytest.raises(PermissionError, match="RLIMIT_MEMLOCK"):
        memory_lock.lock_memory()
    monkeypatch.setattr(memory_lock, "list_swap_devices", lambda: ["/dev/zram0"])
    memory_lock.warn_if_swappable.cache_clear()
    with FakeReaderHardware(views=("ftir",)) as hardware:
        Camera("ftir", hardware.profile).close()
    assert "may be written to swap" in caplog.text


def test_stored_profile_gets_a_warning_with_the_upgrade_steps(config_file):
    config = load_config(config_file)
    assert check_processing(config).status == "skip"
    shutil.copy(ROOT / "tests/compatibility/version_1/profile.toml", config.state_dir)
    result = check_processing(config)
    assert (result.status, "denoise" in result.detail, "--no-processing" in result.remedy) == (
        "warn",
        True,
        True,
    )
