"""Start the daemon from a configuration, and reload its configuration, model and reader while it runs."""

import ctypes
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import zmq

from raspireader_pad.config import DEFAULT_ENDPOINT, DEFAULT_EVENTS, DEFAULT_STATE_DIR, Config
from raspireader_pad.errors import ConfigError, PadError, ServiceError
from raspireader_pad.filesystem import FileLock
from raspireader_pad.readers.configuration import is_camera_reader, load_reader_profile
from raspireader_pad.scoring.model import Model, require_signature
from raspireader_pad.service.authentication import CurveAuthenticator, load_client_roles
from raspireader_pad.service.camera_lock import CameraLocks
from raspireader_pad.service.connections import raise_descriptor_limit
from raspireader_pad.service.control import RELOAD_OP, VALIDATE_MODEL_OP, ControlCommand, ControlSocket
from raspireader_pad.service.endpoints import Endpoint
from raspireader_pad.service.model_validation import validate_model
from raspireader_pad.service.recorder import Recorder
from raspireader_pad.service.resources import (
    CAMERAS_LEASED_ERROR,
    NO_MODEL_ERROR,
    ServiceResources,
    Snapshot,
    load_detector,
)
from raspireader_pad.service.scoring_worker import CallbackQueue
from raspireader_pad.service.server import Daemon
from raspireader_pad.service.transport import EventPublisher, RequestSocket

log = logging.getLogger(__name__)

# A stored format: daemons of different releases must exclude each other.
DAEMON_LOCK_FILE_NAME = "daemon.lock"
RELOADABLE_KEYS = {
    "model",
    "model_keys",
    "client_keys",
    "accept_model",
    "press",
    "level",
    "min_light_response",
    "threads",
    "queue_length",
    "lockout",
    "audit",
    "captures",
}

_LINGER_MS = 300  # time to flush the last verdicts at shutdown
_POLL_INTERVAL_S = 0.25
_REOPEN_INTERVAL_S = 5.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # mallopt parameters in glibc's malloc.h


def configure_allocator() -> None:
    """Limit heap growth. Call this before any thread starts.

    By default glibc gives each thread an arena, which retains tens of megabytes.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)
    # Full frames are unmapped when freed; the smaller buffers of one verdict are reused by the next.
    mallopt(_M_MMAP_THRESHOLD, 2_000_000)
    mallopt(_M_TRIM_THRESHOLD, 16_000_000)


@contextmanager
def open_daemon(
    config: Config, *, reload_config: Callable[[], Config] | None = None, wait_for_model: bool = False
) -> Iterator[Daemon]:
    """Yield a daemon that is ready to run. Validation precedes any side effect; the sockets are bound last.

    `reload_config` returns the configuration for a reload. `wait_for_model` allows starting with no model.
    """
    validate_endpoints(config)
    endpoints = Endpoint.parse(config.endpoint), Endpoint.parse(config.events)
    authenticator = create_authenticator(config)
    model_path = _resolve_installed_model(config)
    detector = None if wait_for_model and not (config.model or model_path) else load_detector(config)
    with ExitStack() as stack:
        for endpoint in endpoints:
            stack.enter_context(endpoint.reserve_address())
        state_dir = stack.enter_context(_acquire_state_directory(config))
        resources = ServiceResources(config, detector, stack.enter_context(closing(CameraLocks(state_dir))))
        stack.enter_context(closing(resources)).sync_reader_state()
        recorder = Recorder(resources.snapshot, state_dir, stack)
        request_socket, publisher = _bind_sockets(stack, *endpoints, authenticator)
        callbacks = stack.enter_context(closing(CallbackQueue()))
        daemon = Daemon(resources, request_socket, publisher, recorder, callbacks)
        control_socket = stack.enter_context(closing(ControlSocket(state_dir)))
        reload_manager = ReloadManager(
            daemon, resources, control_socket, reload_config or (lambda: config), model_path, authenticator
        )
        stack.callback(reload_manager.close)
        yield daemon


def validate_endpoints(config: Config) -> None:
    """Require two distinct endpoints, and reject a reader other than the cameras on a default endpoint."""
    if Endpoint.parse(config.endpoint) == Endpoint.parse(config.events):
        raise ConfigError(f"endpoint and events must differ, but both are {Endpoint.parse(config.endpoint)}")
    if not is_camera_reader(config.reader) and _uses_default_endpoint(config) and not config.allow_simulated:
        raise ConfigError(
            f"the reader {config.reader} gives simulated verdicts, and kiosks trust the default endpoints;"
            " set both --endpoint and --events, or pass --allow-simulated"
            " (in the configuration, allow_simulated = true)"
        )


def create_authenticator(config: Config) -> CurveAuthenticator | None:
    """Load the keys, if either endpoint is TCP."""
    is_local = Endpoint.parse(config.endpoint).is_local and Endpoint.parse(config.events).is_local
    return None if is_local else CurveAuthenticator(config)


class ReloadManager:
    """Handles control commands, reloads, model changes and camera leases in a thread of its own.

    The daemon keeps serving while a model loads. `model_path` is the result of `_resolve_installed_model`
    from just before the daemon's model was loaded.
    """

    def __init__(
        self,
        daemon: Daemon,
        resources: ServiceResources,
        control_socket: ControlSocket,
        reload_config: Callable[[], Config],
        model_path: Path | None,
        authenticator: CurveAuthenticator | None,
    ) -> None:
        self._authenticator = authenticator
        self._daemon = daemon
        self._resources = resources
        self._control_socket = control_socket
        self._reload_config = reload_config
        self._model_path = model_path
        self._next_reopen_time = 0.0
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run_loop, name="reload", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_stopping = True
        self._control_socket.stop_listening()
        self._thread.join(0.2)

    def _run_loop(self) -> None:
        while not self._is_stopping:
            try:
                self._control_socket.serve_command(self._handle_command, _POLL_INTERVAL_S)
                if not self._is_stopping:
                    self._poll_changes()
            except CancelledError:
                return  # the daemon has stopped
            except (PadError, OSError) as error:
                log.error("%s", error)
            except Exception:
                log.exception("internal error")

    def _poll_changes(self) -> None:
        if self._daemon.reload_requested:
            self._daemon.reload_requested = False
            self._reload_resources()
        resources = self._resources
        error = resources.blocking_error
        reader_failed = error not in (None, CAMERAS_LEASED_ERROR, NO_MODEL_ERROR)
        is_reopen_due = reader_failed and time.monotonic() >= self._next_reopen_time
        if is_reopen_due or resources.camera_locks.is_lease_requested() != (error is CAMERAS_LEASED_ERROR):
            self._next_reopen_time = time.monotonic() + _REOPEN_INTERVAL_S
            self._daemon.run_maintenance(resources.try_sync_reader_state)
            self._daemon.announce_change("profile")  # a lease holder may have changed it
        # An installer can crash between replacing the symlink and sending its command.
        if _resolve_installed_model(resources.config) not in (None, self._model_path):
            self._apply_config(resources.config)

    def _handle_command(self, command: ControlCommand) -> str | None:
        """Execute `command`, and return the digest of the model being served."""
        config = self._resources.config
        if command.op == RELOAD_OP:
            self._reload_resources()
        elif command.op == VALIDATE_MODEL_OP:
            model = Model.read(Path(command.model_directory))
            require_signature(Path(command.model_directory), config.model_keys, model.sha256)
            validate_model(config, model.manifest, model.digest)
        elif config.model is None:  # a configured model takes precedence over the installed one
            self._apply_config(config)
        detector = self._resources.detector
        return detector.model.digest if detector else None

    def _reload_resources(self) -> None:
        old_config, new_config = self._resources.config, self._reload_config()
        changed_keys = {
            key for key in Config.__struct_fields__ if getattr(old_config, key) != getattr(new_config, key)
        }
        if restart_keys := sorted(changed_keys - RELOADABLE_KEYS):
            raise ConfigError(f"a change of {', '.join(restart_keys)} needs a restart; nothing was reloaded")
        if self._resources.reader and is_camera_reader(new_config.reader):
            load_reader_profile(new_config)  # raises for an invalid profile, before the reader is closed
        self._apply_config(new_config, is_reload=True)
        log.info("reloaded the configuration")
        reader, error = self._resources.reader, self._resources.blocking_error
        if error in (CAMERAS_LEASED_ERROR, NO_MODEL_ERROR):
            return
        if reader_error := error or (reader and reader.last_error):
            raise ServiceError(f"the configuration was reloaded, but the reader is not ready: {reader_error}")

    def _apply_config(self, config: Config, *, is_reload: bool = False) -> None:
        """Load the model for `config` and switch to both. If loading raises, nothing is switched."""
        old_detector = self._resources.detector
        roles = load_client_roles(config) if self._authenticator and is_reload else None
        self._model_path = _resolve_installed_model(config)
        detector = load_detector(config) if old_detector or config.model or self._model_path else None
        if self._authenticator and roles is not None:
            self._authenticator.set_roles(roles)  # before maintenance, which waits for a press to finish
        snapshot = Snapshot(config, detector)
        if self._resources.requires_reopening(snapshot, is_reload=is_reload):
            self._daemon.run_maintenance(partial(self._resources.reopen_reader, snapshot))
        else:
            self._resources.snapshot = snapshot
        self._daemon.announce_change("reload" if is_reload else "model")
        if detector and (not old_detector or old_detector.model.digest != detector.model.digest):
            digest = detector.model.digest
            log.info("serving the model %s", digest, extra={"PAD_MODEL": digest})


def _resolve_installed_model(config: Config) -> Path | None:
    """Return the target of the installed model's symlink; None if it is absent or `config.model` is set."""
    symlink = Path(config.state_dir) / "model"
    return symlink.resolve() if config.model is None and symlink.exists() else None


def _uses_default_endpoint(config: Config) -> bool:
    endpoints = {Endpoint.parse(config.endpoint), Endpoint.parse(config.events)}
    return bool(endpoints & {Endpoint.parse(DEFAULT_ENDPOINT), Endpoint.parse(DEFAULT_EVENTS)})


@contextmanager
def _acquire_state_directory(config: Config) -> Iterator[Path]:
    """Lock and yield the state directory.

    A test daemon gets a temporary directory in place of the default, to keep out of the production records.
    """
    state_dir = Path(config.state_dir)
    is_production = is_camera_reader(config.reader) or _uses_default_endpoint(config)
    if state_dir == DEFAULT_STATE_DIR and not is_production and config.captures.keep == "none":
        with tempfile.TemporaryDirectory(prefix="pad-") as temporary_directory:
            yield Path(temporary_directory)
        return
    state_dir.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(state_dir / DAEMON_LOCK_FILE_NAME) as lock:
        if not lock.acquire():
            raise ServiceError(
                f"another daemon is already running on {state_dir}; choose another --state-dir"
            )
        yield state_dir


def _bind_sockets(
    stack: ExitStack,
    request_endpoint: Endpoint,
    event_endpoint: Endpoint,
    authenticator: CurveAuthenticator | None,
) -> tuple[RequestSocket, EventPublisher]:
    raise_descriptor_limit()
    context = stack.enter_context(zmq.Context())
    context.linger = _LINGER_MS
    if authenticator:
        stack.enter_context(authenticator.start_thread(context))
    router = context.socket(zmq.ROUTER)
    request_socket = RequestSocket(router, None if request_endpoint.is_local else authenticator)
    stack.callback(request_socket.close)
    if event_endpoint.is_local:
        event_socket = context.socket(zmq.PUB)
    else:
        event_socket = context.socket(zmq.XPUB)
        event_socket.xpub_verbose = True  # report every subscriber, not only a topic's first
    publisher = EventPublisher(event_socket, None if event_endpoint.is_local else authenticator)
    stack.callback(publisher.close)
    for endpoint, socket in (event_endpoint, event_socket), (request_endpoint, router):
        if authenticator and not endpoint.is_local:
            authenticator.configure_socket(socket)
        endpoint.bind_socket(socket)
    return request_socket, publisher
