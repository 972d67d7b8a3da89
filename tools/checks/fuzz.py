"""Fuzz requests, configuration files and model manifests. None may crash, hang or give a false `live`."""

import argparse
import copy
import faulthandler
import hashlib
import json
import logging
import random
import re
import tempfile
import tomllib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import jsonschema
import tomli_w
import zmq
from msgspec.structs import replace
from scripted_daemon import (
    FINGERS,
    ScriptedReader,
    assert_true,
    build_config,
    fork_process,
    run_scripted_daemon,
    wait_for_daemon,
)
from tiny_model import SPOOF_FINGERS, write_model

from raspireader_pad import Client, Detector, PadError, Presentation
from raspireader_pad.config import load_config
from raspireader_pad.progress import track_progress
from raspireader_pad.service import resources
from raspireader_pad.service.lifecycle import open_daemon, validate_endpoints
from raspireader_pad.service.messages import build_message_schema

EDGE_CASE_VALUES: list[Any] = [
    *(None, True, False, 0, 1, -1, 2, 16, 512, 2**31, 2**63, 10**400, 0.5, -0.0, 1e-320, 1e308),
    *(float("nan"), float("inf")),
    *("", " ", "live", "press", "verify", "\0", "\ud800", "../x", "=1+1", "x" * 5000),
    *([], {}, [[]], [1, 2], {"v": 1}, [None] * 3000),
]
EDGE_CASE_BYTES = [
    *(b"\0", b"\xff", b'"', b"\\", b"\n"),
    *(b"[" * 3000, b'{"a":' * 3000, b"9" * 5000, b"-", b"e999"),
]
type OutcomeLabels = Generator[str]  # runs one case per iteration, and yields a label for its outcome


def mutate_document(document: Any, encode: Callable[[Any], str], rng: random.Random) -> bytes:
    """Encode `document` with some values replaced or deleted, or with some encoded bytes replaced."""
    encoded = bytearray(encode(document).encode())
    if rng.random() < 0.6:
        mutated = copy.deepcopy(document)
        for _ in range(rng.randint(1, 2)):
            container, key = rng.choice(list(walk_entries(mutated)))
            if rng.random() < 0.15:
                del container[key]
            else:
                container[key] = copy.deepcopy(rng.choice(EDGE_CASE_VALUES))
        with suppress(TypeError):  # TOML has no null
            return encode(mutated).encode(errors="surrogatepass")
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(encoded) + 1)
        encoded[offset : offset + rng.choice((0, 1, 1, 8, 10**6))] = rng.choice(
            [b"", rng.randbytes(1), *EDGE_CASE_BYTES]
        )
    return bytes(encoded)


def walk_entries(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (container, key) recursively, for every dict entry and the first four items of every list."""
    keys = node if isinstance(node, dict) else range(min(len(node), 4)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from walk_entries(node[key])


def fuzz_requests(directory: Path, rng: random.Random) -> OutcomeLabels:
    """Check that only a request valid under the published schema gets `live`. The finger is always live."""
    config = build_config(directory, directory / "state", model=str(directory / "model"))
    daemon = fork_process(run_scripted_daemon, config)
    wait_for_daemon(config)
    schema = build_message_schema()
    request_validator, reply_validator = (
        jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": schema["$defs"]})
        for name in ("VerifyRequest", "reply")
    )
    try:
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.linger = 0
            socket.connect(config.endpoint)
            while True:
                op = rng.choice(["verify"] * 4 + ["cancel", "status"])
                valid_request = {"v": 1, "op": op, "id": "txn", "timeout_ms": 60_000, "mode": "touch"}
                frame_count = rng.choice([1] * 20 + [2, 30])
                frames = [mutate_document(valid_request, json.dumps, rng) for _ in range(frame_count)]
                socket.send_multipart(frames)
                assert_true(socket.poll(60_000), f"no reply within 60 s to {frames!r:.300}")
                reply = json.loads(socket.recv_multipart()[0])
                reply_validator.validate(reply)
                assert_true(reply.get("reason") != "internal_error", f"internal_error for {frames!r:.300}")
                if reply.get("verdict") == "live":
                    is_valid = len(frames) == 1 and request_validator.is_valid(json.loads(frames[0]))
                    assert_true(is_valid, f"live for the invalid request {frames!r:.300}")
                    yield "valid verify request"
                else:
                    yield reply.get("reason", "other op")
    finally:
        daemon.terminate()
        daemon.join()


def fuzz_configurations(directory: Path, rng: random.Random) -> OutcomeLabels:
    """Check that a daemon with any accepted configuration still rejects a spoof.

    The mutated reader, paths and addresses are only parsed; the daemon runs with fixed values for them.
    """
    example_text = (Path(__file__).parents[2] / "deploy/config.toml").read_text()
    valid_document = tomllib.loads(re.sub(r"(?m)^#(?=\w)", "", example_text))
    base_config = build_config(directory, directory / "state", model=str(directory / "model"))
    fixed_settings = {
        key: getattr(base_config, key)
        for key in ("reader", "model", "state_dir", "endpoint", "events", "metrics")
    }
    while True:
        (directory / "config.toml").write_bytes(mutate_document(valid_document, tomli_w.dumps, rng))
        is_started = False
        try:
            config = load_config(directory / "config.toml")
            validate_endpoints(config)
            with (
                mock.patch.object(resources, "create_reader", lambda *_: ScriptedReader(SPOOF_FINGERS[0])),
                open_daemon(replace(config, **fixed_settings)) as daemon,
                ThreadPoolExecutor(1) as pool,
                Client(base_config.endpoint, allow_simulated=True, connect_timeout=60) as client,
            ):
                is_started = True
                daemon_future = pool.submit(daemon.run)
                try:
                    result = client.verify(60)
                finally:
                    daemon.stop()
                    daemon_future.result()
        except PadError as error:
            assert_true(not is_started, f"the daemon started, but the request failed: {error}")
            yield "configuration rejected"
        else:
            assert_true(result.verdict == "spoof", f"expected spoof, received {result} with {config}")
            yield "configuration accepted, spoof rejected"


def fuzz_manifests(directory: Path, rng: random.Random) -> OutcomeLabels:
    """Check that a mutated manifest fails its checksum, then load it with the checksum updated.

    It may then be a valid model, which may accept a spoof only if its members, threshold or fusion changed.
    """
    model_path = write_model(directory / "mutated-model")
    manifest_path, checksums_path = model_path / "manifest.json", model_path / "SHA256SUMS"
    original_bytes, original_checksums = manifest_path.read_bytes(), checksums_path.read_text()
    original_sha256 = hashlib.sha256(original_bytes).hexdigest()
    original_manifest = Detector(model_path).model.manifest
    spoof = FINGERS[SPOOF_FINGERS[0]]
    blank = Presentation({"processed": spoof.views["processed"] * 0}, spoof.meta)
    config = build_config(directory, directory / "state", model=str(model_path))
    while True:
        mutated_bytes = mutate_document(json.loads(original_bytes), json.dumps, rng)
        manifest_path.write_bytes(mutated_bytes)
        checksums_path.write_text(original_checksums)
        with suppress(PadError):
            Detector(model_path)
            assert_true(False, "a manifest that fails its checksum was loaded")
        mutated_sha256 = hashlib.sha256(mutated_bytes).hexdigest()
        checksums_path.write_text(original_checksums.replace(original_sha256, mutated_sha256))
        try:
            detector = resources.load_detector(config)
        except PadError:
            yield "manifest rejected"
            continue
        assert_true(not detector.judge(blank), f"live for a blank image with {mutated_bytes!r:.2000}")
        result, manifest = detector.judge(spoof), detector.model.manifest
        json.dumps(result.to_dict(), allow_nan=False)
        if result:
            scoring_fields = ("members", "threshold", "fusion")
            is_unchanged = all(
                getattr(manifest, key) == getattr(original_manifest, key) for key in scoring_fields
            )
            assert_true(not is_unchanged, f"live for a spoof with {mutated_bytes!r:.2000}")
        yield (
            "loaded, spoof accepted by changed scoring parameters" if result else "loaded, spoof not accepted"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000, help="number of cases per target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()
    fuzzers = {"requests": fuzz_requests, "configurations": fuzz_configurations, "manifests": fuzz_manifests}
    with tempfile.TemporaryDirectory(prefix="pad-") as temporary_directory:
        directory = Path(temporary_directory)
        write_model(directory / "model")
        for target_name, fuzzer in fuzzers.items():
            outcomes, outcome_counts = fuzzer(directory, random.Random(options.seed)), Counter[str]()
            for _ in track_progress(range(options.cases), target_name, options.cases):
                outcome_counts[next(outcomes)] += 1
                faulthandler.dump_traceback_later(120, exit=True)  # exits if the next case hangs
            faulthandler.cancel_dump_traceback_later()
            outcomes.close()
            print(f"ok: {target_name}: {dict(outcome_counts)}", flush=True)


if __name__ == "__main__":
    main()
