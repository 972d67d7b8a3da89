"""Install or roll back a model, and notify the daemon if one is running."""

import logging
from dataclasses import dataclass
from pathlib import Path

from raspireader_pad.config import find_config_file, load_config
from raspireader_pad.errors import ModelError
from raspireader_pad.scoring.model import Model, require_signature
from raspireader_pad.scoring.store import ModelStore
from raspireader_pad.service.control import (
    LOAD_INSTALLED_MODEL_OP,
    VALIDATE_MODEL_OP,
    ControlCommand,
    send_command,
)
from raspireader_pad.service.model_validation import validate_compatibility, validate_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChange:
    """The field names are the `--json` keys of `model install` and `model rollback`."""

    digest: str  # of the installed model
    serving: str | None  # the digest of the daemon's model after the change; None if no daemon is running


class ModelInstaller:
    def __init__(self, config_path: Path | None, state_dir: str | None) -> None:
        self._config = load_config(config_path, state_dir=state_dir)
        self._has_config_file = find_config_file(config_path) is not None
        self._state_dir = Path(self._config.state_dir).absolute()
        self._store = ModelStore(self._state_dir)

    def install_model(self, source: Path) -> ModelChange:
        return self._notify_daemon(self._store.install(source, self._validate_model))

    def roll_back_model(self) -> ModelChange:
        return self._notify_daemon(self._store.rollback(self._validate_model))

    def _notify_daemon(self, digest: str) -> ModelChange:
        reply = send_command(self._state_dir, ControlCommand(LOAD_INSTALLED_MODEL_OP))
        return ModelChange(digest, reply.model if reply else None)

    def _validate_model(self, directory: Path) -> None:
        """Validate against the running daemon's configuration, or else the configuration file.

        With neither, the reader is unknown, so errors that a setting could resolve are only warnings.
        """
        require_signature(directory, self._config.model_keys)  # the daemon may not have reloaded them yet
        if send_command(self._state_dir, ControlCommand(VALIDATE_MODEL_OP, str(directory))):
            return
        model = Model.read(directory)
        validate_compatibility(self._config, model.manifest)
        try:
            validate_model(self._config, model.manifest, model.digest)
        except ModelError as error:
            if self._has_config_file:
                raise
            log.warning("warning: a daemon with the cameras would reject this model: %s", error)
