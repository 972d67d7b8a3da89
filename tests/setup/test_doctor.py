import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from support.reader import FakeReaderHardware, wait_until
from tiny_model import write_model

from raspireader_pad.config import load_config
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.scoring.model import Model
from raspireader_pad.service.authentication import create_key_files
from raspireader_pad.service.camera_lock import lease_cameras
from raspireader_pad.service.lifecycle import open_daemon
from raspireader_pad.setup.doctor import (
    check_disk_space,
    check_libraries,
    check_permissions,
    check_temperature_and_voltage,
    run_checks,
)

CHECK_NAMES = [
    "os",
    "libraries",
    "permissions",
    "disk",
    "swap",
    "temperature",
    "profile",
    "cameras",
    "lights",
    "model",
    "sockets",
    "speed",
    "processing",
]


@pytest.fixture
def config(config_file, model_dir, stubbed_library_check):
    return load_config(config_file, model=str(model_dir), allow_simulated=True)


def test_unconfigured_system_fails_with_a_remedy_for_each_failure(cli, config_file):
    process = cli("doctor", "--config", config_file, "--json", status=1)
    results = {result["check"]: result for result in map(json.loads, process.stdout.splitlines())}
    assert list(results) == CHECK_NAMES
    assert "setup" in results["profile"]["remedy"]
    assert "model install" in results["model"]["remedy"]
    assert all(result["remedy"] for result in results.values() if result["status"] in {"warn", "fail"})
    assert process.stderr.startswith("error: these checks failed:")


def test_valid_simulated_reader_passes(in_process_cli, config_file, model_dir):
    stdout = in_process_cli(
        "doctor", "--config", config_file, "--reader", "simulated", "--model", model_dir
    ).stdout
    assert "onnxruntime" in stdout
    assert "scoring a simulated finger takes" in stdout
    assert "FAIL" not in stdout


def test_cameras_are_checked_when_free_and_skipped_when_locked(config):
    path = get_profile_path(config.state_dir)
    with FakeReaderHardware() as hardware:
        write_profile(path, hardware.profile)
        results = dict(run_checks(config))
        assert [results[name].status for name in ("profile", "cameras", "lights")] == ["ok"] * 3
        assert not hardware.lights_on

        missing_camera = replace(hardware.profile.cameras["direct"], id="/unplugged")
        write_profile(
            path,
            replace(
                hardware.profile, cameras=hardware.profile.cameras | {"direct": missing_camera}, views={}
            ),
        )
        results = dict(run_checks(config))
        assert "direct camera is missing" in results["cameras"].detail
        assert "cables" in results["cameras"].remedy
        assert "no geometry" in results["profile"].detail

        with lease_cameras(config):
            assert dict(run_checks(config))["cameras"].detail == "the cameras are locked by another process"


def test_corrupt_or_disallowed_simulated_model_fails(config, model_dir, tmp_path):
    assert "simulated" in dict(run_checks(replace(config, allow_simulated=False)))["model"].detail
    model_copy = shutil.copytree(model_dir, tmp_path / "model")
    next(model_copy.glob("*.onnx")).write_bytes(b"truncated")
    result = dict(run_checks(replace(config, model=str(model_copy))))["model"]
    assert result.status == "fail"
    assert "checksum" in result.detail


def test_library_that_crashes_on_import_is_reported(tmp_path, monkeypatch):
    (tmp_path / "crashing_module.py").write_text("import os\nos._exit(132)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert check_libraries(("json", "crashing_module")).detail.startswith(
        "crashing_module cannot be imported: it crashed"
    )


@pytest.mark.parametrize(
    ("millidegrees", "low_voltage", "status"),
    [(55000, 0, "ok"), (74000, 0, "warn"), (83000, 0, "fail"), (40000, 1, "fail")],
)
def test_status_follows_temperature_and_voltage(tmp_path, millidegrees, low_voltage, status):
    for name, value in {
        "thermal/thermal_zone0/temp": millidegrees,
        "hwmon/hwmon1/name": "rpi_volt",
        "hwmon/hwmon1/in0_lcrit_alarm": low_voltage,
    }.items():
        file = tmp_path / "sys/class" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{value}\n")
    assert check_temperature_and_voltage(tmp_path).status == status


def test_full_disk_and_world_writable_state_directory_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    assert check_disk_space(tmp_path / "missing/state").status == "fail"
    tmp_path.chmod(0o777)
    assert "chmod o-w" in check_permissions(tmp_path, tmp_path, uses_cameras=True).remedy


def test_daemon_on_tcp_is_checked_with_the_readers_own_key(config, tmp_path):
    public_key, secret_key = create_key_files(tmp_path / "reader")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    kiosk_key = create_key_files(tmp_path / "kiosk")[0]
    config = replace(config, endpoint=endpoint, server_key=str(secret_key), client_keys=(str(kiosk_key),))
    with FakeReaderHardware() as hardware, ThreadPoolExecutor(1) as executor:
        write_profile(get_profile_path(config.state_dir), hardware.profile)
        config = replace(config, model=str(write_model(tmp_path / "model", profile=hardware.profile)))
        config = replace(config, accept_model=Model.read(tmp_path / "model").digest)
        with open_daemon(config) as daemon:
            daemon_future = executor.submit(daemon.run)
            try:
                wait_until(lambda: daemon.get_status().ready)
                results = dict(run_checks(config))
            finally:
                daemon.stop()
                daemon_future.result()
    assert [results[name].status for name in ("cameras", "lights", "sockets")] == ["ok"] * 3
    result = dict(run_checks(replace(config, server_key=str(public_key))))["sockets"]
    assert (result.status, "no secret key" in result.detail) == ("fail", True)
