"""Create the configured reader, and read and write its profile file. No reader falls back to another."""

from pathlib import Path

import msgspec
import tomli_w

from raspireader_pad.config import Config, read_toml
from raspireader_pad.errors import ConfigError
from raspireader_pad.filesystem import expand_user, write_atomically
from raspireader_pad.profile import Profile, reference_profile
from raspireader_pad.readers.base import Reader

CAMERA_READER_NAME = "picamera"
# Without a delay, a virtual reader would consume its presentations before any client had subscribed.
_CONTINUOUS_DELAY_S = 1.0


def is_camera_reader(reader_name: str) -> bool:
    """Return whether `reader_name` selects the real cameras. Raise `ConfigError` if it is invalid."""
    scheme, _, path = reader_name.partition(":")
    if reader_name not in {CAMERA_READER_NAME, "simulated"} and not (scheme == "replay" and path):
        raise ConfigError(
            f"there is no reader {reader_name!r}; choose from {CAMERA_READER_NAME}, replay:PATH, simulated"
        )
    return reader_name == CAMERA_READER_NAME


def create_reader(config: Config, model_profile: Profile | None) -> Reader:
    """Create the configured reader without opening it. Only the simulated reader uses `model_profile`."""
    if is_camera_reader(config.reader):
        from raspireader_pad.readers.camera_reader import CameraReader

        return CameraReader(load_reader_profile(config))
    delay_s = config.placement_delay_s
    if delay_s is None:
        delay_s = _CONTINUOUS_DELAY_S if config.mode == "continuous" else 0.0
    if config.reader == "simulated":
        from raspireader_pad.readers.simulated import SimulatedReader

        return SimulatedReader(model_profile or reference_profile(), delay_s)
    from raspireader_pad.readers.replay import ReplayReader

    return ReplayReader(Path(expand_user(config.reader.removeprefix("replay:"))), delay_s)


def load_reader_profile(config: Config) -> Profile:
    """Load and validate the profile that configures the cameras.

    The model's profile is never a substitute, because it may describe another unit.
    """
    from raspireader_pad.readers.camera_reader import require_geometry

    path = get_profile_path(config.state_dir)
    if not path.exists():
        raise ConfigError(f"this reader has no profile at {path}; create one with `raspireader-pad setup`")
    profile = read_profile(path)
    require_geometry(profile)
    return profile


def get_profile_path(state_dir: str | Path) -> Path:
    return Path(state_dir) / "profile.toml"


def read_profile(path: Path) -> Profile:
    """Decode a profile file, or raise a `ConfigError` that names the file and the invalid key."""
    return read_toml(path, Profile)


def write_profile(path: Path, profile: Profile) -> None:
    table = msgspec.to_builtins(profile)
    # TOML has no null.
    table["cameras"] = {
        view: {key: value for key, value in camera.items() if value is not None}
        for view, camera in table["cameras"].items()
    }
    write_atomically(path, tomli_w.dumps(table).encode())
