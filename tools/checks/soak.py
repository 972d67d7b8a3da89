"""Soak test of the daemon: concurrent clients, with camera faults, disconnections and model changes.

Every reply is compared with the expected reply to its request, and every verdict with the audit trail.
"""

import argparse
import math
import random
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import zmq
from scripted_daemon import (
    CAMERA_FAULT,
    DRIVER_EXCEPTION,
    FINGERS,
    NO_FINGER,
    assert_true,
    build_config,
    encode_scenario_timeout,
    fork_process,
    run_scripted_daemon,
    wait_for_daemon,
)
from tiny_model import write_model

from raspireader_pad import Detector, Result
from raspireader_pad.config import AuditSettings
from raspireader_pad.service.audit import read_audit_records
from raspireader_pad.service.model_installer import ModelInstaller

CLIENT_COUNT = 8
MAX_MEMORY_GROWTH_MB = 8


class Action(NamedTuple):
    weight: int  # percentage of requests
    expected_reason: str | None  # None if it depends on the finger


ACTIONS = {
    "finger": Action(92, None),
    "camera_fault": Action(2, "camera_lost"),
    "driver_exception": Action(1, "internal_error"),
    "cancel": Action(1, "cancelled"),
    "timeout": Action(1, "timeout"),
    "bad_request": Action(1, "bad_request"),
    "disconnect": Action(2, "cancelled"),
}
FAULT_SCENARIOS = {"camera_fault": CAMERA_FAULT, "driver_exception": DRIVER_EXCEPTION}


class ResourceUsage(NamedTuple):
    resident_mb: float
    fd_count: int


class LoadGenerator:
    """Sends random requests. `expected_results` is keyed by model digest, then by finger number."""

    def __init__(self, endpoint: str, expected_results: dict[str, dict[int, Result]]) -> None:
        self.endpoint = endpoint
        self.expected_results = expected_results
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.reasons_by_id: dict[str, str] = {}  # includes the requests of clients that disconnected
        self.served_digests: set[str] = set()
        self.is_stopping = False

    def connect_socket(self) -> zmq.Socket[bytes]:
        dealer = self.context.socket(zmq.DEALER)
        dealer.linger = 0
        dealer.connect(self.endpoint)
        return dealer

    def run_client(self, client_index: int, request_count: int, seed: int) -> None:
        rng = random.Random(f"{seed}/{client_index}")
        dealer = self.connect_socket()
        for request_index in range(request_count):
            if self.is_stopping:
                break
            request_id = f"{client_index}-{request_index}"
            [action] = rng.choices(list(ACTIONS), [weight for weight, _ in ACTIONS.values()])
            scenario = (
                rng.choice(list(FINGERS)) if action == "finger" else FAULT_SCENARIOS.get(action, NO_FINGER)
            )
            timeout_ms = {"timeout": 0, "bad_request": -1}.get(
                action, 1000 * encode_scenario_timeout(scenario)
            )
            dealer.send_json({"v": 1, "op": "verify", "id": request_id, "timeout_ms": timeout_ms})
            if action == "cancel":
                dealer.send_json({"v": 1, "op": "cancel", "id": request_id})
            if action == "disconnect":
                # The request blocks the reader for minutes unless the daemon detects the disconnection.
                # The status reply confirms that the daemon has received it.
                dealer.send_json({"v": 1, "op": "status", "id": "before-disconnect"})
                assert_true(dealer.poll(60_000), "no reply to status within 60 s")
                dealer.close()
                dealer, self.reasons_by_id[request_id] = self.connect_socket(), "cancelled"
            else:
                self.reasons_by_id[request_id] = self.check_reply(
                    dealer, request_id, scenario, ACTIONS[action].expected_reason
                )
        assert_true(not dealer.poll(50), f"client {client_index} received more replies than it sent requests")
        dealer.close()

    def check_reply(
        self, dealer: zmq.Socket[bytes], request_id: str, scenario: int, expected_reason: str | None
    ) -> str:
        """Receive and check one reply, and return its reason."""
        assert_true(dealer.poll(60_000), f"no reply to request {request_id} within 60 s")
        reply = dealer.recv_json()
        assert isinstance(reply, dict)
        image = dealer.recv() if dealer.rcvmore else None
        result = self.expected_results[reply["model"]].get(scenario)
        expected = (
            (request_id, expected_reason, None, None)
            if result is None
            else (request_id, result.reason, result.score, result.image)
        )
        assert_true(
            (reply["id"], reply["reason"], reply["score"], image) == expected,
            f"received {reply}, expected (id, reason, score, image) = {expected!r:.200}",
        )
        self.served_digests.add(reply["model"])
        return str(reply["reason"])


def measure_resource_usage(pid: int | None) -> ResourceUsage:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return ResourceUsage(int(status["VmRSS"].split()[0]) / 1000, len(list(Path(f"/proc/{pid}/fd").iterdir())))


def run_soak_test(directory: Path, request_count: int, seed: int) -> None:
    state_dir = directory / "state"
    model_paths = [write_model(directory / f"model-{variant}", variant) for variant in range(3)]
    (directory / "config.toml").write_text('reader = "simulated"')
    installer = ModelInstaller(directory / "config.toml", str(state_dir))
    installer.install_model(model_paths[0])
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        metrics_address = f"127.0.0.1:{port_probe.getsockname()[1]}"
    audit_settings = AuditSettings(max_records=request_count)
    config = build_config(
        directory, state_dir, metrics=metrics_address, queue_length=100, audit=audit_settings
    )
    daemon = fork_process(run_scripted_daemon, config)
    wait_for_daemon(config)
    expected_results = {
        detector.model.digest: {number: detector.judge(finger) for number, finger in FINGERS.items()}
        for detector in map(Detector, model_paths)
    }
    generator = LoadGenerator(config.endpoint, expected_results)
    time.sleep(0.5)
    idle_fd_count = measure_resource_usage(daemon.pid).fd_count
    memory_samples_mb, switch_count = [], 0
    start_time = last_report_time = time.monotonic()
    requests_per_client = math.ceil(request_count / CLIENT_COUNT)
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        futures = [
            pool.submit(generator.run_client, index, requests_per_client, seed)
            for index in range(CLIENT_COUNT)
        ]
        try:
            while wait(futures, min(0.5, request_count / 20_000), "FIRST_EXCEPTION").not_done:
                for future in futures:
                    if future.done():
                        future.result()
                switch_count += 1
                if switch_count % 4 == 0:
                    change = installer.roll_back_model()
                else:
                    change = installer.install_model(model_paths[switch_count % 4 - 1])
                assert_true(
                    change.serving == change.digest,
                    f"the daemon serves the model {change.serving}, expected {change.digest}",
                )
                memory_samples_mb.append(measure_resource_usage(daemon.pid).resident_mb)
                if time.monotonic() > last_report_time + 15:
                    last_report_time = time.monotonic()
                    print(
                        f"{len(generator.reasons_by_id)} requests, {memory_samples_mb[-1]:.1f} MB", flush=True
                    )
        finally:
            generator.is_stopping = True
        for future in futures:
            future.result()
    elapsed_s, deadline = time.monotonic() - start_time, time.monotonic() + 30
    while (fd_count := measure_resource_usage(daemon.pid).fd_count) > idle_fd_count:
        if time.monotonic() >= deadline:
            break
        time.sleep(0.1)
    daemon.terminate()
    daemon.join()

    audited = sorted((record.id, record.reason) for record in read_audit_records(state_dir))
    replied = sorted(generator.reasons_by_id.items())
    warmup_peak_mb, peak_mb = (
        max(memory_samples_mb[: len(memory_samples_mb) // 5 + 1]),
        max(memory_samples_mb),
    )
    growth_mb = peak_mb - warmup_peak_mb
    print(
        f"{len(replied)} requests from {CLIENT_COUNT} clients in {elapsed_s:.0f} s,"
        f" {switch_count} model switches"
    )
    print(dict(Counter(generator.reasons_by_id.values())))
    print(f"peak memory {warmup_peak_mb:.1f} MB in the first fifth, {peak_mb:.1f} MB overall")
    print(f"file descriptors {idle_fd_count} before, {fd_count} after")
    assert_true(daemon.exitcode == 0, f"the daemon's exit code is {daemon.exitcode}, expected 0")
    assert_true(
        len(generator.served_digests) > 1,
        f"replies came from the models {generator.served_digests}, expected at least 2 models",
    )
    assert_true(
        audited == replied, f"the {len(audited)} audit records differ from the {len(replied)} replies"
    )
    assert_true(
        growth_mb < MAX_MEMORY_GROWTH_MB,
        f"memory grew by {growth_mb:.1f} MB (limit {MAX_MEMORY_GROWTH_MB} MB)",
    )
    assert_true(fd_count <= idle_fd_count, f"{fd_count - idle_fd_count} file descriptors leaked")
    print("ok: no wrong, crossed or missing reply")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pad-") as temporary_directory:
        run_soak_test(Path(temporary_directory), options.requests, options.seed)


if __name__ == "__main__":
    main()
