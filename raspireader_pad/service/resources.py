"""The daemon's configuration, detector and reader, each of which can be replaced at run time."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from raspireader_pad.config import Config
from raspireader_pad.errors import ModelError, PadError, UnscorableError
from raspireader_pad.readers.base import Reader
from raspireader_pad.readers.configuration import create_reader, is_camera_reader
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.model import locate_model, require_signature
from raspireader_pad.service.camera_lock import CameraLocks
from raspireader_pad.service.model_validation import validate_model
from raspireader_pad.verdict import Reason

log = logging.getLogger(__name__)

NO_MODEL_ERROR = UnscorableError(Reason.NO_MODEL, "no model is installed; run raspireader-pad model install")
CAMERAS_LEASED_ERROR = UnscorableError(
    Reason.MAINTENANCE, "the cameras are in use by setup, geometry or collect"
)


def load_detector(config: Config) -> Detector:
    """Load the configured model, and validate its compatibility with `config`."""
    detector = load_trusted_detector(config)
    validate_model(config, detector.model.manifest, detector.model.digest)
    return detector


def load_trusted_detector(config: Config) -> Detector:
    """Load the configured model, validating its signature, checksums and test vectors."""
    directory = locate_model(config.model, Path(config.state_dir)).resolve()
    require_signature(directory, config.model_keys)  # before ONNX Runtime parses it
    detector = Detector(directory, threads=config.threads)
    require_signature(directory, config.model_keys, detector.model.sha256)
    return detector


class Snapshot(NamedTuple):
    """A configuration and the detector that was validated for it. They are replaced together."""

    config: Config
    detector: Detector | None


class ServiceResources:
    """Any thread may read the attributes. Only maintenance tasks open or close the reader.

    `blocking_error` is None if and only if there are both a detector and an open reader.
    """

    def __init__(self, config: Config, detector: Detector | None, camera_locks: CameraLocks) -> None:
        self.snapshot = Snapshot(config, detector)
        self.on_lift: Callable[[float], None] = lambda empty_since: None
        self.reader: Reader | None = None
        self.blocking_error: UnscorableError | None = NO_MODEL_ERROR
        self.reader_name = config.reader.partition(":")[0]
        self.has_cameras = is_camera_reader(config.reader)
        self.camera_locks = camera_locks
        self._reader_stack = ExitStack()

    @property
    def config(self) -> Config:
        return self.snapshot.config

    @property
    def detector(self) -> Detector | None:
        return self.snapshot.detector

    @property
    def simulated(self) -> bool:
        return not self.has_cameras or bool(self.detector and self.detector.model.manifest.simulated)

    def requires_reopening(self, snapshot: Snapshot, *, is_reload: bool) -> bool:
        """Return whether the switch to `snapshot` affects the reader."""
        old_detector, detector = self.detector, snapshot.detector
        if not (self.reader and old_detector and detector):
            return True
        # The simulated reader takes its geometry from the model; the cameras take theirs from a file.
        if self.reader_name == "simulated":
            return old_detector.model.manifest.profile != detector.model.manifest.profile
        return is_reload and self.has_cameras

    def reopen_reader(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        with suppress(PadError, OSError):  # reopening reports any persistent error
            self.close()
        self.try_sync_reader_state()

    def try_sync_reader_state(self) -> None:
        """Call `sync_reader_state`, logging a change of state instead of raising."""
        previous_state = str(self.blocking_error)
        with suppress(PadError, OSError):  # stored in `blocking_error`
            self.sync_reader_state()
        if str(self.blocking_error) != previous_state:
            log.info("%s", self.blocking_error or "the reader is open")

    def sync_reader_state(self) -> None:
        """Close the reader if a lease is requested, else open it if there is a model. Raises on failure."""
        if self.camera_locks.is_lease_requested():
            self.blocking_error = CAMERAS_LEASED_ERROR
            self.close()
        elif self.detector is None:
            self.blocking_error = NO_MODEL_ERROR
        elif self.reader is None:
            self._open_reader(self.detector)

    def close(self) -> None:
        """Close the reader and release the device lock. `sync_reader_state` can reopen it."""
        self.reader = None
        try:
            self._reader_stack.close()
        finally:
            self.camera_locks.device_lock.release()

    def _open_reader(self, detector: Detector) -> None:
        if not self.camera_locks.device_lock.acquire():
            self.blocking_error = CAMERAS_LEASED_ERROR
            return
        manifest = detector.model.manifest
        try:
            # The profile may have changed during a lease.
            validate_model(self.config, manifest, detector.model.digest)
            reader = create_reader(self.config, manifest.profile)
            reader.enable_monitoring(
                lambda empty_since: self.on_lift(empty_since), self.config.min_light_response
            )
            self._reader_stack.enter_context(reader)
        except Exception as error:
            detail = str(error) if isinstance(error, PadError | OSError) else type(error).__name__
            reason = Reason.WRONG_INPUT if isinstance(error, ModelError) else Reason.CAMERA_LOST
            self.blocking_error = UnscorableError(reason, detail)
            self.close()
            raise
        self.reader_name, self.has_cameras = reader.name, reader.is_camera
        self.reader, self.blocking_error = reader, None
