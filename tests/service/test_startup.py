import os
import socket

import pytest
from msgspec.structs import replace

from raspireader_pad import Detector
from raspireader_pad.config import DEFAULT_ENDPOINT, DEFAULT_EVENTS, Config
from raspireader_pad.errors import ConfigError, ModelError, ServiceError
from raspireader_pad.scoring.manifest import ErrorRate, OperatingPoint
from raspireader_pad.service.endpoints import Endpoint
from raspireader_pad.service.lifecycle import validate_endpoints
from raspireader_pad.service.model_validation import validate_model


@pytest.fixture(scope="module")
def manifest(model_dir):
    return Detector(model_dir).model.manifest


def build_error_rate(value):
    return ErrorRate(value=value, low=0, high=1, errors=1, count=100, groups=10)


@pytest.mark.parametrize("reader", ["simulated", "replay:prints"])
def test_virtual_readers_are_rejected_on_default_endpoints(reader, endpoint, events_endpoint):
    custom_config = Config(reader=reader, endpoint=endpoint, events=events_endpoint)
    validate_endpoints(custom_config)
    for overrides in (
        {"endpoint": DEFAULT_ENDPOINT},
        {"events": DEFAULT_EVENTS},
        {"events": DEFAULT_ENDPOINT},
        {"endpoint": "ipc:///run//raspireader-pad/./request"},
    ):
        with pytest.raises(ConfigError, match="--allow-simulated"):
            validate_endpoints(replace(custom_config, **overrides))
        validate_endpoints(replace(custom_config, allow_simulated=True, **overrides))


def test_camera_reader_rejects_simulated_model(manifest):
    simulated_manifest = replace(manifest, simulated=True, apcer=build_error_rate(0), levels={})
    with pytest.raises(ModelError, match="simulated data"):
        validate_model(Config(accept_model="digest"), simulated_manifest, "digest")
    validate_model(Config(allow_simulated=True), simulated_manifest, "digest")


@pytest.mark.parametrize(
    ("apcer", "expected_error"), [(None, "unmeasured"), (build_error_rate(0.151), "15.1%")]
)
def test_camera_reader_requires_accept_model_for_high_or_unmeasured_apcer(manifest, apcer, expected_error):
    weak_manifest = replace(manifest, simulated=False, apcer=apcer, levels={})
    for config in Config(), Config(accept_model="another"), Config(allow_simulated=True):
        with pytest.raises(ModelError, match=expected_error):
            validate_model(config, weak_manifest, "digest")
    validate_model(Config(accept_model="digest"), weak_manifest, "digest")
    validate_model(Config(reader="replay:prints"), weak_manifest, "digest")
    validate_model(Config(), replace(weak_manifest, apcer=build_error_rate(0.15)), "digest")


def test_apcer_limit_applies_at_configured_level(manifest):
    levels = {
        level: OperatingPoint(threshold=manifest.threshold, apcer=build_error_rate(apcer))
        for level, apcer in (("convenient", 0.2), ("balanced", 0.1))
    }
    real_manifest = replace(manifest, simulated=False, levels=levels)
    validate_model(Config(), real_manifest, "digest")
    with pytest.raises(ModelError, match="at level convenient"):
        validate_model(Config(level="convenient"), real_manifest, "digest")


def test_model_without_matcher_view_is_rejected(manifest):
    members = [replace(member, weight=1) for member in manifest.members if member.crop.view == "direct"]
    direct_only_manifest = replace(manifest, inputs={"direct": manifest.inputs["direct"]}, members=members)
    with pytest.raises(ModelError, match="ftir or processed"):
        validate_model(Config(reader="simulated"), direct_only_manifest, "digest")


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("tcp://a b:5555", "invalid endpoint"),
        ("tcp://127.0.0.1", "invalid endpoint"),
        ("tcp://127.0.0.1:70000", "invalid endpoint"),
        ("ipc://@abstract", "invalid endpoint"),
        ("/a/path", "invalid endpoint"),
        ("ipc:///" + "x" * 120, "too long"),
    ],
)
def test_invalid_endpoints_are_rejected(text, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        Endpoint.parse(text)


@pytest.mark.parametrize("distinct_setting", ["endpoint", "events"])
def test_second_daemon_fails_without_affecting_first(
    start_daemon, connect_socket, connect_subscriber, socket_directory, distinct_setting
):
    boot_id = start_daemon().get_status().boot_id
    with pytest.raises(ServiceError, match="already running"):
        start_daemon(**{distinct_setting: f"ipc://{socket_directory}/other"})
    assert connect_socket().fetch_reply("status")["boot_id"] == boot_id
    assert connect_subscriber().receive_event()["boot_id"] == boot_id


def test_existing_file_or_foreign_socket_is_not_replaced(start_daemon, socket_directory):
    (socket_directory / "notes").write_text("user data")
    with pytest.raises(ServiceError, match="not a socket"):
        start_daemon(endpoint=f"ipc://{socket_directory}/notes")
    assert (socket_directory / "notes").read_text() == "user data"
    with socket.socket(socket.AF_UNIX) as foreign_socket:
        foreign_socket.bind(str(socket_directory / "request"))
        foreign_socket.listen()
        with pytest.raises(ServiceError, match="in use"):
            start_daemon()
    assert start_daemon().get_status().ready  # a stale socket file, as after a crash, is replaced


def test_socket_mode_is_660_regardless_of_umask(start_daemon, socket_directory):
    previous_umask = os.umask(0)
    try:
        start_daemon()
    finally:
        os.umask(previous_umask)
    assert {(socket_directory / name).stat().st_mode & 0o777 for name in ("request", "events")} == {0o660}


def test_two_daemons_cannot_share_state_directory(start_tiny_daemon, connect_socket, socket_directory):
    start_tiny_daemon()
    with pytest.raises(ServiceError, match="--state-dir"):
        start_tiny_daemon(
            endpoint=f"ipc://{socket_directory}/other", events=f"ipc://{socket_directory}/another"
        )
    assert connect_socket().fetch_reply()["verdict"] == "live"
