"""Soak and kill test with the cameras on the libcamera stub: each contact answers exactly one request.

A simulated finger is placed and used by one request. While it rests on the platen, the daemon is disturbed,
and a further request must get no verdict on it. After the lift, the next finger must be accepted.
"""

import argparse
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import msgspec
import numpy as np
import tomli_w
from camera_daemon import EMPTY, SharedPlaten, build_camera_config
from scripted_daemon import assert_true, fork_process, get_socket_path, wait_for_daemon
from soak import MAX_MEMORY_GROWTH_MB, measure_resource_usage
from tiny_model import write_model

from raspireader_pad import Client, Detector, PadError, Presentation
from raspireader_pad.presentation import Meta
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.service.audit import read_audit_records
from raspireader_pad.service.control import ControlCommand, send_command

ACTIONS = ("none", "dark", "reload", "switch", "kill")
FINGER_COUNT = 3
TIMEOUT_S = 60


def decode_image(png: bytes | None) -> np.ndarray:
    assert png
    return np.asarray(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)).ravel()


class CameraSoak:
    def __init__(self, directory: Path, rng: random.Random) -> None:
        self.directory, self.rng = directory, rng
        self.platen = platen = SharedPlaten(FINGER_COUNT)
        write_profile(get_profile_path(directory), platen.profile)
        self.model_paths = [
            write_model(directory / f"model-{index}", index, profile=platen.profile) for index in (0, 1)
        ]
        detector = Detector(self.model_paths[0])
        self.expected_images = [
            decode_image(detector.judge(Presentation(frames, Meta(profile=platen.profile))).image)
            for frames in platen.frames
        ]
        self.live_ids: set[str] = set()
        self.write_config()
        self.start_daemon()
        self.client = Client(self.config.endpoint, allow_simulated=True, connect_timeout=TIMEOUT_S)

    def write_config(self) -> None:
        self.config = build_camera_config(self.directory, self.model_paths[0])
        table = {key: value for key, value in msgspec.to_builtins(self.config).items() if value is not None}
        (self.directory / "config.toml").write_text(tomli_w.dumps(table))

    def start_daemon(self) -> None:
        get_socket_path(self.config).unlink(missing_ok=True)
        self.daemon = fork_process(self.platen.run_daemon, self.directory / "config.toml")
        wait_for_daemon(self.config)

    def wait_for_status(self, field: str, expected: object) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while getattr(status := self.client.status(TIMEOUT_S), field) != expected:
            assert_true(
                time.monotonic() < deadline, f"{field} is not {expected} after {TIMEOUT_S} s: {status}"
            )
            time.sleep(0.02)

    def run_contact(self, index: int, action: str) -> str:
        """Run one contact from placement to lift, and return how its own request ended."""
        finger_index = self.platen.finger_index.value = index % FINGER_COUNT
        if is_settling := index % 3 == 1:
            self.end_request_while_finger_settles(action)
        else:
            self.check_live_result(f"contact-{index}", finger_index)
            self.disturb_daemon(action)
        self.wait_for_status("ready", True)
        result = self.client.verify(self.rng.uniform(0.6, 1.0))
        assert_true(
            result.score is None, f"contact {index} answered a second request after {action}: {result}"
        )
        self.platen.finger_index.value = EMPTY
        self.wait_for_status("contact", "available")
        return "ended while settling" if is_settling else "live"

    def check_live_result(self, request_id: str, finger_index: int) -> None:
        result = self.client.verify(TIMEOUT_S, id=request_id)
        assert_true(result, f"{request_id} got {result}, expected live")
        correlations = [
            np.corrcoef(decode_image(result.image), image)[0, 1] for image in self.expected_images
        ]
        assert_true(np.argmax(correlations) == finger_index, f"{request_id} got the image of another finger")
        self.live_ids.add(request_id)

    def end_request_while_finger_settles(self, action: str) -> None:
        self.platen.is_moving.value, cancel_event = True, threading.Event()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self.client.verify, TIMEOUT_S, cancel=cancel_event)
            self.wait_for_status("contact", "assigned")
            time.sleep(self.rng.uniform(0.1, 0.4))
            self.disturb_daemon(action)
            cancel_event.set()
            error = future.exception()
            assert_true(
                isinstance(error, PadError) if error else future.result().score is None,
                "a moving finger was scored",
            )
        self.platen.is_moving.value = False

    def disturb_daemon(self, action: str) -> None:
        if action == "dark":
            self.platen.is_dark.value = True
            time.sleep(self.rng.uniform(0.2, 2))
            self.platen.is_dark.value = False
        elif action == "kill":
            time.sleep(self.rng.uniform(0, 0.1))
            self.daemon.kill()
            self.daemon.join()
            self.start_daemon()
        elif action != "none":
            if action == "switch":
                self.model_paths.reverse()
                self.write_config()
            send_command(self.directory, ControlCommand("reload"))


def run_camera_soak(directory: Path, contact_count: int, actions: list[str], seed: int) -> None:
    rng = random.Random(seed)
    soak, counts, usages = CameraSoak(directory, rng), Counter[str](), []
    for index in range(contact_count):
        action = rng.choice(actions)
        counts.update([action, soak.run_contact(index, action)])
        usages.append(measure_resource_usage(soak.daemon.pid))
    soak.client.close()
    soak.daemon.terminate()
    soak.daemon.join()
    audited_ids = {record.id for record in read_audit_records(directory) if record.score is not None}
    assert_true(audited_ids == soak.live_ids, f"the audit trail differs in {audited_ids ^ soak.live_ids}")
    assert_true(soak.daemon.exitcode == 0, f"the daemon's exit code is {soak.daemon.exitcode}, expected 0")
    print(f"{contact_count} contacts: {dict(counts)}")
    if "kill" not in actions:
        early, late = usages[: len(usages) // 2 + 1], usages[len(usages) // 2 :]
        early_mb, late_mb = (max(usage.resident_mb for usage in half) for half in (early, late))
        early_fds, late_fds = (min(usage.fd_count for usage in half) for half in (early, late))
        print(f"peak memory {early_mb:.1f} MB in the first half, {late_mb:.1f} MB in the second")
        print(f"file descriptors {early_fds} in the first half, {late_fds} in the second")
        assert_true(late_mb - early_mb < MAX_MEMORY_GROWTH_MB, f"memory grew by {late_mb - early_mb:.1f} MB")
        assert_true(late_fds <= early_fds, f"{late_fds - early_fds} file descriptors leaked")
    print("ok: no contact answered two requests, and every new finger was accepted and audited")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contacts", type=int, default=100)
    parser.add_argument(
        "--actions", nargs="+", choices=ACTIONS, default=ACTIONS[:-1], help="Default: all but kill."
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="pad-") as temporary_directory:
        run_camera_soak(Path(temporary_directory), options.contacts, options.actions, options.seed)


if __name__ == "__main__":
    main()
