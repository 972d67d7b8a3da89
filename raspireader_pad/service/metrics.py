"""Prometheus metrics, served over HTTP if `metrics` is configured. docs/operations.md lists them."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from raspireader_pad.errors import ServiceError
from raspireader_pad.service.audit_writer import AuditWriter
from raspireader_pad.service.captures import CaptureWriter
from raspireader_pad.service.drift import DriftMonitor, ImageQuality
from raspireader_pad.service.endpoints import parse_listen_address
from raspireader_pad.service.messages import Blocker, Status, VerdictMessage
from raspireader_pad.service.metrics_server import MetricsServer
from raspireader_pad.verdict import Reason, Verdict

THERMAL_ZONE = Path("/sys/class/thermal/thermal_zone0/temp")
_DRIFT_SAVE_INTERVAL_S = 10.0
_NAMESPACE = "raspireader_pad"
_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_HELP_BY_MEASURE = {
    "brightness": "Recent median of the mean grey level, from 0 to 255",
    "contrast": "Recent median of the standard deviation, in grey levels",
    "sharpness": "Recent median of the Laplacian's standard deviation divided by the contrast",
}
_CAMERA_FAULT_REASONS = {Reason.CAMERA_LOST, Reason.BAD_FRAMES}


class MetricsExporter(Collector):
    def __init__(
        self, address: str, state_dir: Path, capture_writer: CaptureWriter, audit_writer: AuditWriter
    ) -> None:
        self._state_dir = state_dir
        self._capture_writer = capture_writer
        self._audit_writer = audit_writer
        self._closed = threading.Event()
        self.drift_monitor = DriftMonitor(state_dir)
        self.status: Status | None = None
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def create_counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(name, help_text, labels, _NAMESPACE, registry=registry)

        self._verdict_counter = create_counter("verdicts", "Verdicts sent", "verdict", "reason")
        for reason in Reason:  # rate() misses the first event of a series that starts at 1
            self._verdict_counter.labels(reason.verdict, reason)
        self._camera_fault_counter = create_counter("camera_faults", "Captures failed by a camera fault")
        self.lockout_counter = create_counter("lockouts", "Lockouts after repeated spoofs")
        self._latency_histogram = Histogram(
            "latency_seconds",
            "Latency by stage",
            ["stage"],
            _NAMESPACE,
            registry=registry,
            buckets=_LATENCY_BUCKETS_S,
        )
        self._view_gap_histogram = Histogram(
            "view_gap_seconds",
            "Time between the exposures of the two views",
            namespace=_NAMESPACE,
            registry=registry,
            buckets=_LATENCY_BUCKETS_S,
        )
        host, port = parse_listen_address(address)
        try:
            self._http_server = MetricsServer(host, port, registry)
        except OSError as error:
            raise ServiceError(f"cannot serve metrics on {address}: {error.strerror}") from error
        threading.Thread(target=self._save_drift_periodically, name="drift", daemon=True).start()

    def record_verdict(self, message: VerdictMessage, quality: ImageQuality | None) -> None:
        self._verdict_counter.labels(message.verdict, message.reason).inc()
        self._camera_fault_counter.inc(message.reason in _CAMERA_FAULT_REASONS)
        for stage, duration_ms in message.timings_ms.items():
            if stage == "view_gap":  # not a stage: it lies within `capture`
                self._view_gap_histogram.observe(duration_ms / 1000)
            else:
                self._latency_histogram.labels(stage).observe(duration_ms / 1000)
        self.drift_monitor.add_verdict(message.reason)
        if quality and message.score is not None:
            self.drift_monitor.add_sample(quality, message.score, message.model)

    def close(self) -> None:
        self._closed.set()
        self._http_server.close()
        self.drift_monitor.save_samples()

    def _save_drift_periodically(self) -> None:
        while not self._closed.wait(_DRIFT_SAVE_INTERVAL_S):
            self.drift_monitor.save_samples()

    def collect(self) -> Iterator[Metric]:
        if status := self.status:
            yield _build_gauge("ready", "1 if the daemon is ready, otherwise 0", status.ready)
            yield _build_gauge("pending_requests", "Requests waiting for a verdict", status.pending)
            blocked = GaugeMetricFamily(f"{_NAMESPACE}_blocked", "1 for the status's cause", labels=["by"])
            for blocker in get_args(Blocker):
                blocked.add_metric([blocker], status.cause == blocker)
            yield blocked
            labels = {
                "model": status.model or "",
                "reader": status.reader,
                "simulated": str(status.simulated).lower(),
                "reader_id": status.reader_id or "",
                "version": status.version or "",
            }
            info = GaugeMetricFamily(f"{_NAMESPACE}_info", "Current model and reader", labels=list(labels))
            info.add_metric(list(labels.values()), 1)
            yield info
        free_bytes = shutil.disk_usage(self._state_dir).free
        yield _build_gauge("disk_free_bytes", "Free space in the state directory", free_bytes)
        database = self._audit_writer.database
        for name, help_text, count in (
            ("captures_skipped", "Captures not saved", self._capture_writer.skipped_count),
            ("audit_failures", "Failed writes to the audit trail", self._audit_writer.failure_count),
            (
                "audit_replacements",
                "Replacements of a lost or damaged audit trail",
                database.replacement_count,
            ),
        ):
            yield CounterMetricFamily(f"{_NAMESPACE}_{name}", help_text, count)
        damaged_count = len(database.damaged_directory_names)
        yield _build_gauge(
            "audit_damaged_trails", "Damaged audit trails in the state directory", damaged_count
        )
        with suppress(OSError, ValueError):
            yield _build_gauge("temperature_celsius", "CPU temperature", int(THERMAL_ZONE.read_text()) / 1000)
        yield from _build_drift_gauges(self.drift_monitor)


def _build_drift_gauges(monitor: DriftMonitor) -> Iterator[Metric]:
    if (shift := monitor.compute_score_shift()) is not None:
        yield _build_gauge(
            "score_drift", "Recent median score minus the calibration median, in standard deviations", shift
        )
    for name, verdict in ("rejection_rate", Verdict.SPOOF), ("retry_rate", Verdict.RETRY):
        if (rate := monitor.compute_verdict_rate(verdict)) is not None:
            yield _build_gauge(name, f"Fraction of recent presentations with the verdict {verdict}", rate)
    medians = monitor.compute_quality_medians()
    for measure, help_text in _HELP_BY_MEASURE.items():
        family = GaugeMetricFamily(f"{_NAMESPACE}_image_{measure}", help_text, labels=["view"])
        for key, value in medians.items():
            if key.endswith(f"/{measure}"):
                family.add_metric([key.partition("/")[0]], value)
        yield family
    family = GaugeMetricFamily(
        f"{_NAMESPACE}_image_quality_ratio",
        "An image measure divided by its baseline",
        labels=["view", "measure"],
    )
    for key, value in monitor.compute_quality_ratios().items():
        family.add_metric(key.split("/"), value)
    yield family


def _build_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"{_NAMESPACE}_{name}", help_text, value)
