"""What the daemon records: the audit trail, retained captures, drift and metrics."""

import csv
import io
import json
import os
import re
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scripted_daemon import CAMERA_FAULT, FINGERS, ScriptedReader
from support.daemon import fetch_metrics
from support.reader import wait_until
from tiny_model import LIVE_FINGERS, SPOOF_FINGERS

from raspireader_pad import Detector, load_presentation
from raspireader_pad.config import AuditSettings, CaptureSettings
from raspireader_pad.scoring.model import Model
from raspireader_pad.service import captures, drift, metrics
from raspireader_pad.service.audit import AuditRecord, read_audit_records, write_csv
from raspireader_pad.service.audit_database import AuditDatabase
from raspireader_pad.verdict import Reason, Verdict


def test_verdict_is_audited_before_reply(start_tiny_daemon, connect_socket, state_dir, cli):
    start_tiny_daemon()
    client = connect_socket()
    for index, scenario in enumerate([LIVE_FINGERS[0], SPOOF_FINGERS[0], CAMERA_FAULT]):
        start_time = datetime.now(UTC)
        reply = client.run_scenario(scenario, f"txn-{index}")
        [record] = read_audit_records(state_dir, since=start_time)
        assert all(
            getattr(record, key) == reply[key] for key in ("id", "verdict", "score", "scores", "model")
        )
        assert record.image_sha256 == reply.get("image", {}).get("sha256")
    assert [record.id for record in read_audit_records(state_dir, last=2)] == ["txn-1", "txn-2"]
    json_output = cli("audit", "--state-dir", state_dir, "--id", "txn-1", "--json").stdout
    assert json.loads(json_output)["verdict"] == "spoof"
    csv_output = cli("audit", "--state-dir", state_dir, "--csv").stdout
    assert len(list(csv.DictReader(io.StringIO(csv_output)))) == 3
    files = [path for path in state_dir.iterdir() if path.is_file()]
    assert not any(b"PNG" in path.read_bytes() or path.stat().st_mode & 0o077 for path in files)


def test_audit_trail_is_bounded_and_bad_requests_evict_no_verdicts(
    start_tiny_daemon, connect_socket, state_dir
):
    start_tiny_daemon(audit=AuditSettings(max_records=3))
    client = connect_socket()
    for op in "verify", "invalid":
        for index in range(8):
            client.fetch_reply(op, f"{op}-{index}")
    assert [record.id for record in read_audit_records(state_dir)] == [
        f"{op}-{index}" for op in ("verify", "invalid") for index in (5, 6, 7)
    ]


@given(st.text(min_size=1))
@example("=1+1")
@example(" @SUM(A1)")
@example("a;=1+1\t=2\r\n=3")
def test_csv_export_contains_no_formulas(id):
    file = io.StringIO(newline="")
    write_csv([AuditRecord(1, "t", id, "live", "ok", 0.1, 0.5, {}, "m", None, False, None, id, id)], file)
    assert len(file.getvalue().splitlines()) == 2
    for separator in ",;\t":
        cells = [
            cell for row in csv.reader(file.getvalue().splitlines(), delimiter=separator) for cell in row
        ]
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)


@pytest.mark.parametrize("required", [True, False])
def test_full_disk_blocks_live_verdicts_only_if_audit_is_required(
    start_tiny_daemon, connect_socket, state_dir, monkeypatch, required
):
    max_page_count, open_connection = 1000, AuditDatabase.open_connection

    def open_limited_connection(database):
        connection = open_connection(database)
        connection.execute(f"PRAGMA max_page_count = {max_page_count}")
        return connection

    monkeypatch.setattr(AuditDatabase, "open_connection", open_limited_connection)
    start_tiny_daemon(audit=AuditSettings(required=required))
    max_page_count = 1  # SQLite then reports a full disk when it must grow
    client = connect_socket()
    replies = [client.fetch_reply(id=f"{index:0200}") for index in range(20)]
    recorded_live_ids = {record.id for record in read_audit_records(state_dir) if record.verdict == "live"}
    replied_live_ids = {reply["id"] for reply in replies if reply["verdict"] == "live"}
    assert 0 < len(recorded_live_ids) < 20
    assert replied_live_ids == (recorded_live_ids if required else {reply["id"] for reply in replies})
    assert replies[-1]["reason"] == ("audit_failed" if required else "ok")
    assert bool(client.attachments) == client.fetch_reply("status")["ready"] == (not required)
    max_page_count = 1000
    client.wait_for_status(ready=True, detail="")
    records = [(record.id, record.reason) for record in read_audit_records(state_dir)]
    assert records == [(reply["id"], reply["reason"]) for reply in replies]


@pytest.mark.parametrize(
    ("keep", "expected_verdicts"), [("none", []), ("rejected", ["spoof"]), ("all", ["live", "spoof"])]
)
def test_retained_captures_replay_to_same_score(
    start_tiny_daemon, connect_socket, state_dir, tiny_models, keep, expected_verdicts
):
    start_tiny_daemon(captures=CaptureSettings(keep=keep))
    client = connect_socket()
    scores = {
        reply["verdict"]: reply["score"]
        for reply in map(client.run_scenario, (LIVE_FINGERS[0], SPOOF_FINGERS[0]))
    }
    wait_until(lambda: keep == "none" or list(state_dir.glob("captures/*-spoof")))
    directories = sorted(state_dir.glob("captures/*"))
    replayed_scores = [Detector(tiny_models[0]).judge(load_presentation(path)).score for path in directories]
    assert replayed_scores == [scores[verdict] for verdict in expected_verdicts]


def test_captures_respect_size_age_and_free_space_limits(tmp_path, monkeypatch):
    def write_captures(record_numbers, **settings):
        writer = captures.CaptureWriter(tmp_path, CaptureSettings(**settings))
        for record_number in record_numbers:
            writer.submit_capture(FINGERS[0], Verdict.LIVE, record_number)
        writer.close(60)
        return sorted(int(directory.name.split("-")[1]) for directory in tmp_path.glob("*-live"))

    (tmp_path / "unrelated").mkdir()
    assert write_captures([1], keep="all") == [1]
    capture_bytes = sum(file.stat().st_size for file in tmp_path.glob("*-live/*"))
    assert write_captures([2, 3, 4], keep="all", max_megabytes=2.5 * capture_bytes / 1e6) == [3, 4]
    os.utime(min(tmp_path.glob("*-live")), (0, time.time() - 8 * 86400))
    assert write_captures([]) == [4]
    monkeypatch.setattr(captures, "MIN_FREE_BYTES", 10**18)
    assert write_captures([5], keep="all") == [4]
    assert (tmp_path / "unrelated").exists()


def test_moved_capture_expires_while_writer_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "_PRUNE_INTERVAL_S", 0.02)
    with closing(captures.CaptureWriter(tmp_path, CaptureSettings(keep="all"))) as writer:
        for record_number in 1, 2:
            writer.submit_capture(FINGERS[0], Verdict.LIVE, record_number)
        wait_until(lambda: len(list(tmp_path.glob("*-live"))) == 2)
        (tmp_path / "review/later").mkdir(parents=True)
        old, recent = (
            path.rename(tmp_path / "review/later" / path.name) for path in sorted(tmp_path.glob("*-live"))
        )
        os.utime(old / "processed.png", (0, time.time() - 8 * 86400))
        wait_until(lambda: not old.exists())
        assert recent.exists()


def test_drift_survives_restart_and_baseline_survives_model_change(tiny_models, tmp_path):
    detector = Detector(tiny_models[0])

    def measure_drift(model, gain, round_count=8):
        """Each call is one run of the daemon."""
        monitor = drift.DriftMonitor(tmp_path)
        monitor.set_model(model)
        for finger_index in LIVE_FINGERS:
            original = FINGERS[finger_index]
            presentation = replace(
                original, views={"processed": (original.views["processed"] * gain).astype("u1")}
            )
            quality, score = drift.measure_image_quality(presentation), detector.judge(presentation).score
            samples.append((quality, score, model.digest))
        for sample in samples[-len(LIVE_FINGERS) :] * round_count:
            monitor.add_sample(*sample)
        monitor.save_samples()
        return monitor.compute_score_shift(), monitor.compute_quality_ratios().get("processed/brightness")

    samples = []
    assert measure_drift(detector.model, 1, 2) == (None, None)
    assert measure_drift(detector.model, 1, 1) == (pytest.approx(0, abs=0.5), pytest.approx(1, abs=0.02))
    shift, ratio = measure_drift(detector.model, 0.7, 25)
    assert (shift < -2, ratio) == (True, pytest.approx(0.7, abs=0.02))
    assert measure_drift(Model.read(tiny_models[1]), 0.7, 1) == (None, pytest.approx(0.7, abs=0.02))
    (tmp_path / drift.BASELINE_FILE_NAME).unlink()
    assert measure_drift(detector.model, 0.7)[1] == pytest.approx(1, abs=0.02)


def test_baseline_of_first_release_is_used(tmp_path):
    (tmp_path / "quality-baseline.json").write_text('{"model": "0123", "quality": {"ftir/brightness": 80}}')
    monitor = drift.DriftMonitor(tmp_path)
    for _ in range(drift.MIN_SAMPLE_COUNT):
        monitor.add_sample({"ftir/brightness": 40}, 0.5, None)
    assert monitor.compute_quality_ratios() == {"ftir/brightness": 0.5}


def test_rejection_and_retry_rates_are_stored_and_ignore_timeouts(tmp_path):
    monitor = drift.DriftMonitor(tmp_path)
    counts = {Reason.ATTACK_DETECTED: 38, Reason.OK: 4, Reason.PARTIAL_FINGER: 3, Reason.TIMEOUT: 100}
    for reason in Counter(counts).elements():
        monitor.add_verdict(reason)
    monitor.save_samples()
    rates = map(drift.DriftMonitor(tmp_path).compute_verdict_rate, (Verdict.SPOOF, Verdict.RETRY))
    assert list(rates) == [38 / 45, 3 / 45]


def test_metrics_include_every_series_used_by_alerts_and_dashboard(
    start_tiny_daemon, connect_socket, find_free_port, tmp_path, monkeypatch
):
    monkeypatch.setattr(metrics, "THERMAL_ZONE", tmp_path / "temp")
    (tmp_path / "temp").write_text("61500\n")
    address = f"127.0.0.1:{find_free_port()}"
    reader = ScriptedReader()
    reader.view_gap_ms = 400
    start_tiny_daemon(reader, metrics=address)
    client = connect_socket()
    for scenario in [LIVE_FINGERS[0]] * drift.MIN_SAMPLE_COUNT + [SPOOF_FINGERS[0], CAMERA_FAULT]:
        client.run_scenario(scenario)
    client.fetch_reply("status")  # ensures that the last verdict has been counted
    samples = fetch_metrics(address)
    assert samples["verdicts_total", "ok", "live"] == drift.MIN_SAMPLE_COUNT
    assert samples["latency_seconds_count", "members"] == drift.MIN_SAMPLE_COUNT + 1
    assert samples["camera_faults_total",] == 1
    assert samples["temperature_celsius",] == 61.5
    assert samples["ready",] == 1
    assert samples["image_brightness", "processed"] == pytest.approx(100, abs=5)
    assert samples["view_gap_seconds_sum",] == pytest.approx(0.4 * (drift.MIN_SAMPLE_COUNT + 1))
    assert ("latency_seconds_count", "view_gap") not in samples
    for name in "alerts.yml", "dashboard.json":
        text = (Path(__file__).parents[2] / "deploy" / name).read_text()
        assert set(re.findall(r"raspireader_pad_(\w+)", text)) <= {key[0] for key in samples}
