"""Crash recovery test: SIGKILL a busy daemon and a busy installer at random times, then fill their disk.

Every verdict that a client received must be in the audit trail, and every installed model must load.
The full disk is a tmpfs in a private mount namespace, which requires root or user namespaces.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import zmq
from scripted_daemon import (
    assert_true,
    build_config,
    fork_process,
    get_socket_path,
    run_scripted_daemon,
    wait_for_daemon,
)
from tiny_model import write_model

from raspireader_pad import Client, Detector
from raspireader_pad.config import CaptureSettings, Config
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.store import ModelStore
from raspireader_pad.service.audit import DATABASE_FILE_NAME, read_audit_records


def skip_validation(model_directory: Path) -> None:
    """A model validator that accepts every model."""


def cycle_models(store: ModelStore, model_paths: list[Path], digest_pipe: Connection) -> None:
    """Install and roll back until killed. Before each change, send the current and the next digest."""
    digests = [Detector(path).model.digest for path in model_paths]
    for iteration in itertools.count():
        current, *others = store.list_models()
        next_index = (digests.index(current.digest) + 1) % len(model_paths)
        if iteration % 3 == 2 and others and others[0].role == "previous":
            digest_pipe.send({current.digest, others[0].digest})
            store.rollback(skip_validation)
        else:
            digest_pipe.send({current.digest, digests[next_index]})
            store.install(model_paths[next_index], skip_validation)


def check_state_directory(state_dir: Path, expected_digests: set[str], acknowledged_ids: set[str]) -> None:
    digest = Detector(state_dir / "model").model.digest
    assert_true(
        digest in expected_digests, f"the installed model is {digest}, expected one of {expected_digests}"
    )
    for entry in ModelStore(state_dir).list_models():
        digest = Detector(entry.path).model.digest
        assert_true(digest == entry.digest, f"{entry.path} has the digest {digest}, expected {entry.digest}")
    missing_ids = acknowledged_ids - {record.id for record in read_audit_records(state_dir)}
    assert_true(not missing_ids, f"the audit trail lacks the requests {missing_ids}")
    with closing(sqlite3.connect(f"file:{state_dir / DATABASE_FILE_NAME}?mode=ro", uri=True)) as database:
        rows = database.execute("PRAGMA quick_check").fetchall()
        assert_true(rows == [("ok",)], f"the audit database is corrupt: {rows}")


def check_kill_recovery(config: Config, model_paths: list[Path], kill_count: int, rng: random.Random) -> None:
    state_dir, acknowledged_ids, partial_model_count = Path(config.state_dir), set(), 0
    for kill_index in track_progress(range(kill_count), "Killing", kill_count):
        get_socket_path(config).unlink(missing_ok=True)  # wait_for_daemon polls for the new socket file
        daemon = fork_process(run_scripted_daemon, config)
        wait_for_daemon(config)
        digest_reader, digest_writer = multiprocessing.Pipe(duplex=False)
        installer = fork_process(cycle_models, ModelStore(state_dir), model_paths, digest_writer)
        digest_writer.close()
        expected_digests = digest_reader.recv()
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger = 0
            dealer.connect(config.endpoint)
            request_ids = (f"{kill_index}-{index}" for index in itertools.count())
            for request_id in itertools.islice(request_ids, 4):  # pipelined, so that the daemon is never idle
                dealer.send_json({"v": 1, "op": "verify", "id": request_id})
            assert_true(dealer.poll(60_000), "no reply within 60 s of restarting the daemon")
            kill_time = time.monotonic() + rng.uniform(0, 0.08)
            while (remaining_s := kill_time - time.monotonic()) > 0:
                if dealer.poll(int(1000 * remaining_s)):
                    acknowledged_ids.add(receive_reply_id(dealer))
                    dealer.send_json({"v": 1, "op": "verify", "id": next(request_ids)})
            for process in daemon, installer:
                process.kill()
            for process in daemon, installer:
                process.join()
                assert_true(
                    process.exitcode == -signal.SIGKILL,
                    f"a process exited with code {process.exitcode} before SIGKILL",
                )
            while dealer.poll(10):
                acknowledged_ids.add(receive_reply_id(dealer))
        with digest_reader, suppress(EOFError):
            while True:
                expected_digests = digest_reader.recv()
        partial_model_count += any((state_dir / "models").glob(".partial*"))
        check_state_directory(state_dir, expected_digests, acknowledged_ids)
    print(f"ok: {kill_count} kills of each, {partial_model_count} with a model partially copied or removed")
    print(f"ok: all {len(acknowledged_ids)} verdicts that were received are in the audit trail")


def receive_reply_id(dealer: zmq.Socket[bytes]) -> str:
    return str(json.loads(dealer.recv_multipart()[0])["id"])


def check_full_disk_recovery(config: Config, model_paths: list[Path]) -> None:
    state_dir = Path(config.state_dir)
    store = ModelStore(state_dir)
    digest = store.list_models()[0].digest
    daemon = fork_process(run_scripted_daemon, config)
    wait_for_daemon(config)
    with suppress(OSError), (state_dir / "padding").open("wb", buffering=0) as padding_file:
        while True:
            padding_file.write(bytes(4096))
    with Client(config.endpoint, allow_simulated=True) as client:
        results = {f"full-{index}": client.verify(60, id=f"full-{index}") for index in range(50)}
        acknowledged_ids = {request_id for request_id, result in results.items() if result.score is not None}
        reason = results["full-49"].reason
        assert_true(reason == "audit_failed", f"the reason is {reason} on a full disk, expected audit_failed")
        assert_true(not client.status(60).ready, "the daemon reports ready on a full disk")
        with suppress(OSError):
            store.install(model_paths[1], skip_validation)
            assert_true(False, "installing a model on a full disk succeeded, expected OSError")
        daemon.kill()
        daemon.join()
        get_socket_path(config).unlink()
        daemon = fork_process(run_scripted_daemon, config)
        wait_for_daemon(config)
        reason = client.verify(60).reason
        assert_true(
            reason == "audit_failed", f"the reason is {reason} after a restart, expected audit_failed"
        )
        (state_dir / "padding").unlink()
        result = client.verify(60, id="recovered")
        assert_true(result, f"the verdict is {result.verdict} after freeing disk space, expected live")
    daemon.terminate()
    daemon.join()
    check_state_directory(state_dir, {digest}, acknowledged_ids | {"recovered"})
    fault_count = len(results) - len(acknowledged_ids)
    print(
        f"ok: on a full disk {fault_count} of {len(results)} verdicts became faults, and no record was lost"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-full-disk", action="store_true")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (options.no_full_disk or options.in_namespace):
        command = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv, "--in-namespace"]
        sys.exit(subprocess.call(command))
    with tempfile.TemporaryDirectory(prefix="pad-") as temporary_directory:
        directory = Path(temporary_directory)
        model_paths = [write_model(directory / f"model-{variant}", variant) for variant in range(3)]
        ModelStore(directory / "state").install(model_paths[0], skip_validation)
        config = build_config(directory, directory / "state")
        check_kill_recovery(config, model_paths, options.kills, random.Random(options.seed))
        if options.in_namespace:
            mount_point = directory / "tmpfs"
            subprocess.run(
                ["mount", "--mkdir", "-t", "tmpfs", "-o", "size=2m", "tmpfs", mount_point], check=True
            )
            try:
                ModelStore(mount_point).install(model_paths[0], skip_validation)
                config = build_config(directory, mount_point, captures=CaptureSettings(keep="all"))
                check_full_disk_recovery(config, model_paths)
            finally:
                subprocess.run(["umount", "--lazy", mount_point], check=True)


if __name__ == "__main__":
    main()
