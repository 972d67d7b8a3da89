"""The audit trail's content and migration, and its recovery from locks and damage."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace
from scripted_daemon import CAMERA_FAULT, encode_scenario_timeout
from support.daemon import fetch_metrics
from support.reader import wait_until
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS, write_model

from raspireader_pad import Client
from raspireader_pad.errors import ConfigError
from raspireader_pad.scoring.model import Model
from raspireader_pad.service import audit_database
from raspireader_pad.service.audit import DATABASE_FILE_NAME, read_audit_records, read_change_records
from raspireader_pad.service.control import ControlCommand, send_command
from raspireader_pad.setup.reader_checks import ReaderChecks

FIXTURES = Path(__file__).parents[1] / "compatibility/version_1"


def check_sockets(daemon):
    return ReaderChecks(daemon._resources.config).check_sockets()


def test_database_of_first_release_is_migrated_and_continued(start_tiny_daemon, connect_socket, state_dir):
    state_dir.mkdir()
    shutil.copy(FIXTURES / DATABASE_FILE_NAME, state_dir)
    assert list(read_change_records(state_dir)) == []
    start_tiny_daemon()
    client = connect_socket()
    assert client.fetch_reply(id="after-upgrade")["verdict"] == "live"
    *old_records, new_record = read_audit_records(state_dir)
    added_fields = {"level": None, "detail": None, "client": None, "reader_id": None}
    expected = json.loads((FIXTURES / "expected.json").read_text())["audit"]
    assert msgspec.to_builtins(old_records) == [record | added_fields for record in expected]
    assert (new_record.record, new_record.id, new_record.level) == (
        len(expected) + 1,
        "after-upgrade",
        "balanced",
    )
    assert client.fetch_reply("status")["warnings"] == []


def test_record_has_detail_and_client_identity(start_tiny_daemon, connect_socket, state_dir):
    start_tiny_daemon()
    connect_socket().run_scenario(CAMERA_FAULT)
    [record] = read_audit_records(state_dir)
    assert record.detail == "scripted camera fault"
    assert record.client == f"uid={os.getuid()} gid={os.getgid()} pid={os.getpid()}"


def test_starts_and_changes_are_recorded(start_tiny_daemon, state_dir, tiny_models, cli):
    overrides = {}
    start_tiny_daemon(update_config=lambda config: replace(config, **overrides))
    for change in {}, {"level": "strict"}, {"model": str(tiny_models[1])}:
        overrides |= change
        send_command(state_dir, ControlCommand("reload"))
    wait_until(lambda: len(list(read_change_records(state_dir))) == 3)
    output = cli("audit", "--state-dir", state_dir, "--changes", "--json").stdout
    start, *changes = map(json.loads, output.splitlines())
    digests = [Model.read(model).digest for model in tiny_models]
    assert (start["event"], start["model"], start["settings"]["level"]) == ("start", digests[0], "balanced")
    assert [(change["event"], change["settings"]) for change in changes] == [
        ("reload", {"level": "strict"}),
        ("reload", {"model": str(tiny_models[1]), "model_digest": digests[1]}),
    ]


def test_request_may_raise_level_but_not_lower_it(
    start_tiny_daemon, connect_socket, connect_subscriber, state_dir, endpoint, tmp_path
):
    thresholds = {"convenient": 0.99, "balanced": 0.5, "strict": 0.01}
    model = write_model(
        tmp_path / "model", levels={level: thresholds[level] for level in ("convenient", "strict")}
    )
    start_tiny_daemon(model=str(model), update_config=lambda config: replace(config, level="convenient"))
    subscriber, client = connect_subscriber(), connect_socket()

    def assert_verdict(finger, requested_level, expected_level, expected_reason):
        reply = client.fetch_reply(timeout_ms=1000 * encode_scenario_timeout(finger), level=requested_level)
        assert (reply["reason"], reply["level"]) == (expected_reason, expected_level)
        assert reply["threshold"] == thresholds[expected_level]
        [record] = read_audit_records(state_dir, last=1)
        assert record.level == subscriber.receive_event("verdict")["level"] == expected_level

    assert client.fetch_reply("status")["level"] == "balanced"
    assert_verdict(LIVE_FINGERS[0], None, "balanced", "ok")
    assert_verdict(LIVE_FINGERS[0], "strict", "strict", "attack_detected")
    assert_verdict(SPOOF_FINGERS[0], "convenient", "balanced", "attack_detected")
    assert_verdict(CAMERA_FAULT, "strict", "strict", "camera_lost")
    assert_verdict(LIVE_FINGERS[0], "lenient", "balanced", "bad_request")
    send_command(state_dir, ControlCommand("reload"))
    assert_verdict(SPOOF_FINGERS[0], None, "convenient", "ok")
    with Client(endpoint, allow_simulated=True, connect_timeout=60) as python_client:
        assert python_client.status(60).level == "convenient"
        assert python_client.verify(60, level="strict").level == "strict"
        with pytest.raises(ConfigError, match="level must be one of"):
            python_client.verify(60, level="lenient")


def delete_files(path):
    for file in path.parent.glob(f"{path.name}*"):
        file.unlink()


def zero_index_page(path):
    with closing(sqlite3.connect(path, timeout=60)) as database:
        wait_until(lambda: database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0)
        [(page_number,)] = database.execute("SELECT rootpage FROM sqlite_schema WHERE type = 'index'")
    with path.open("r+b") as file:
        file.seek(4096 * (page_number - 1))
        file.write(bytes(4096))


def drop_table(path):
    with closing(sqlite3.connect(path, timeout=60)) as database:
        database.execute("DROP TABLE verdicts")


# The damage, and whether the database must be replaced.
DAMAGES = {
    "all files deleted": (delete_files, True),
    "database deleted": (Path.unlink, True),
    "truncated": (lambda path: os.truncate(path, 0), True),
    "index page zeroed": (zero_index_page, True),
    "wal deleted": (lambda path: Path(f"{path}-wal").unlink(), False),
    "table dropped": (drop_table, False),
}


@pytest.mark.parametrize(("damage", "is_replaced"), DAMAGES.values(), ids=DAMAGES)
def test_verdict_is_recorded_after_damage(
    start_tiny_daemon, connect_socket, state_dir, find_free_port, damage, is_replaced
):
    address = f"127.0.0.1:{find_free_port()}"
    daemon, client = start_tiny_daemon(metrics=address), connect_socket()
    client.fetch_reply(id="before")
    damage(state_dir / DATABASE_FILE_NAME)
    assert client.fetch_reply(id="after")["verdict"] == "live"
    assert [(record.record, record.id) for record in read_audit_records(state_dir, last=1)] == [(2, "after")]
    status = client.fetch_reply("status")
    assert (status["ready"], len(status["warnings"])) == (True, is_replaced)
    assert fetch_metrics(address)["audit_replacements_total",] == is_replaced
    assert check_sockets(daemon).status == ("warn" if is_replaced else "ok")
    assert ("audit_replaced" in {change.event for change in read_change_records(state_dir)}) == is_replaced


def test_database_damaged_before_start_is_moved_aside_whole(start_tiny_daemon, connect_socket, state_dir):
    state_dir.mkdir()
    path = Path(shutil.copy(FIXTURES / DATABASE_FILE_NAME, state_dir))
    zero_index_page(path)
    content = path.read_bytes()
    start_tiny_daemon()
    [directory] = state_dir.glob("audit-damaged-*")
    assert (directory / DATABASE_FILE_NAME).read_bytes() == content
    client = connect_socket()
    assert directory.name in client.fetch_reply("status")["warnings"][0]
    assert client.fetch_reply()["verdict"] == "live"


def test_status_is_answered_during_blocked_audit_write(
    start_tiny_daemon, connect_socket, state_dir, monkeypatch
):
    monkeypatch.setattr(audit_database, "_BUSY_TIMEOUT_S", 600)
    start_tiny_daemon()
    client = connect_socket()
    with closing(sqlite3.connect(state_dir / DATABASE_FILE_NAME, timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        client.send_request()
        connect_socket().wait_for_status(pending=0)
        assert client.fetch_reply("status")["verdicts"]["live"] == 0
    assert client.receive_reply()["verdict"] == "live"


def test_late_record_keeps_time_of_its_verdict(start_tiny_daemon, connect_socket, state_dir, monkeypatch):
    monkeypatch.setattr(audit_database, "_BUSY_TIMEOUT_S", 0)
    start_tiny_daemon()
    client = connect_socket()
    with closing(sqlite3.connect(state_dir / DATABASE_FILE_NAME, timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        assert [client.fetch_reply(id=id)["reason"] for id in "ab"] == ["audit_failed"] * 2
        assert client.fetch_reply("status")["blocked_by"] == "audit"
        unlock_time = datetime.now(UTC)
    client.wait_for_status(ready=True)
    records = list(read_audit_records(state_dir))
    assert [(record.id, record.reason) for record in records] == [
        ("a", "audit_failed"),
        ("b", "audit_failed"),
    ]
    assert all(datetime.fromisoformat(record.time) < unlock_time for record in records)


def test_disk_full_at_start_is_reported_before_any_request(start_tiny_daemon, find_free_port, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    address = f"127.0.0.1:{find_free_port()}"
    daemon = start_tiny_daemon(metrics=address)
    assert daemon.get_status().blocked_by == "audit"
    assert "disk" in check_sockets(daemon).detail
    assert fetch_metrics(address)["blocked", "audit"] == 1
