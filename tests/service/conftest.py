import json
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import zmq
from scripted_daemon import ScriptedReader, encode_scenario_timeout
from support.reader import wait_until
from tiny_model import write_model

from raspireader_pad.config import Config
from raspireader_pad.service import lifecycle, resources

TIMEOUT_MS = 60_000


class JsonSocket:
    """A ZeroMQ socket that exchanges wire messages directly, without `Client`.

    `attachments` holds the frames that followed the JSON frame of the last message received.
    """

    def __init__(self, socket):
        self.socket = socket

    def send_request(self, op="verify", id="a", **fields):
        self.socket.send_json({"v": 1, "op": op, "id": id, "timeout_ms": TIMEOUT_MS, **fields})

    def receive_reply(self):
        body, *self.attachments = self.socket.recv_multipart()
        return json.loads(body)

    def fetch_reply(self, op="verify", id="a", **fields):
        self.send_request(op, id, **fields)
        return self.receive_reply()

    def run_scenario(self, scenario, id="a"):
        """Request a verdict on the finger or failure that `scenario` selects in a `ScriptedReader`."""
        return self.fetch_reply(id=id, timeout_ms=1000 * encode_scenario_timeout(scenario))

    def wait_for_status(self, **expected):
        wait_until(lambda: self.fetch_reply("status").items() >= expected.items())

    def receive_event(self, expected_topic=None):
        while True:
            topic, body, *self.attachments = self.socket.recv_multipart()
            if expected_topic in (None, topic.decode()):
                return json.loads(body)


@pytest.fixture
def exit_stack():
    with ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def socket_directory():
    """A directory whose path is short enough for Unix sockets."""
    with tempfile.TemporaryDirectory(prefix="pad-") as directory:
        yield Path(directory)


@pytest.fixture
def endpoint(socket_directory):
    return f"ipc://{socket_directory}/request"


@pytest.fixture
def events_endpoint(socket_directory):
    return f"ipc://{socket_directory}/events"


@pytest.fixture
def state_dir(tmp_path):
    return tmp_path / "state"


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """The directories of three tiny models, which give the same verdicts and different scores."""
    directory = tmp_path_factory.mktemp("tiny")
    return [write_model(directory / str(variant), variant) for variant in range(3)]


@pytest.fixture
def find_free_port():
    def find_free_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    return find_free_port


@pytest.fixture
def zmq_context():
    context = zmq.Context()
    context.rcvtimeo = TIMEOUT_MS
    yield context
    context.destroy(linger=0)


@pytest.fixture
def connect_socket(zmq_context, endpoint):
    """A function that returns a connected `JsonSocket`, which is closed when the test ends."""
    connections = []

    def connect_socket(socket_type=zmq.DEALER, address=endpoint, **socket_options):
        connection = JsonSocket(zmq_context.socket(socket_type))
        connections.append(connection)
        for name, value in socket_options.items():
            setattr(connection.socket, name, value)
        connection.socket.connect(address)
        return connection

    yield connect_socket
    for connection in connections:
        connection.socket.close(0)


@pytest.fixture
def connect_subscriber(connect_socket, events_endpoint):
    def connect_subscriber():
        subscriber = connect_socket(zmq.SUB, events_endpoint, subscribe=b"")
        subscriber.receive_event("health")  # proves that the subscription has reached the daemon
        return subscriber

    return connect_subscriber


@pytest.fixture
def run_daemon(request, state_dir, endpoint, events_endpoint):
    """A context manager that runs a daemon in a thread.

    On a reload, `update_config` receives the initial configuration and returns the new one.
    """

    @contextmanager
    def run_daemon(update_config=None, wait_for_model=False, **settings):
        defaults = {
            "reader": "simulated",
            "state_dir": str(state_dir),
            "endpoint": endpoint,
            "events": events_endpoint,
            "health_interval_s": 0.05,
        }
        if "model" not in settings:
            defaults["model"] = str(request.getfixturevalue("model_dir"))
        config = Config(**defaults | settings)
        reload_config = update_config and (lambda: update_config(config))
        with (
            lifecycle.open_daemon(
                config, reload_config=reload_config, wait_for_model=wait_for_model
            ) as daemon,
            ThreadPoolExecutor(1) as executor,
        ):
            daemon_future = executor.submit(daemon.run)
            try:
                yield daemon
            finally:
                daemon.stop()
                daemon_future.result()

    return run_daemon


@pytest.fixture
def start_daemon(run_daemon):
    """A function that starts a daemon, which runs until the test ends."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(run_daemon(**settings))


@pytest.fixture
def start_with_reader(start_daemon, monkeypatch):
    """A function that starts a daemon on a `Reader` instance that the test supplies."""

    def start_with_reader(reader, **settings):
        monkeypatch.setattr(resources, "create_reader", lambda config, profile: reader)
        return start_daemon(**settings)

    return start_with_reader


@pytest.fixture
def start_tiny_daemon(start_with_reader, tiny_models):
    """A function that starts a daemon with a tiny model and, by default, a `ScriptedReader`."""
    return lambda reader=None, **settings: start_with_reader(
        reader or ScriptedReader(), **{"model": str(tiny_models[0]), **settings}
    )


@pytest.fixture
def spawn_cli():
    """A function that starts the program in a subprocess, which is killed when the test ends."""
    processes = []

    def spawn_cli(*arguments, **options):
        command = [sys.executable, "-m", "raspireader_pad", *map(str, arguments)]
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        )
        return processes[-1]

    yield spawn_cli
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def samples_by_verdict(model_dir, dataset):
    """For each of `live` and `spoof`, a sample of `dataset` to which the model gives that verdict."""
    from raspireader_pad import Detector
    from raspireader_pad.datasets.finding import find_samples

    detector, samples = Detector(model_dir), {}
    for sample in find_samples(dataset):
        samples.setdefault(detector.judge(sample.load()).verdict, sample)
        if {"live", "spoof"} <= samples.keys():
            return samples
    pytest.fail(f"expected the verdicts live and spoof, got only {list(samples)}")
