"""Copies of libcamera's tuning files in which the adaptive stages are disabled.

LIBCAMERA_RPI_TUNING_FILE would give every camera the same file, whatever its sensor, and picamera2 clears
it. With a directory in LIBCAMERA_IPA_CONFIG_PATH, libcamera selects each sensor's file by name.
"""

import json
import os
import tempfile
from pathlib import Path

from raspireader_pad.profile import Processing

_SEARCH_PATH_VARIABLE = "LIBCAMERA_IPA_CONFIG_PATH"
_INITIAL_SEARCH_PATH = [entry for entry in os.environ.get(_SEARCH_PATH_VARIABLE, "").split(":") if entry]
STOCK_DIRECTORIES = [Path("/usr/local/share/libcamera/ipa"), Path("/usr/share/libcamera/ipa")]

type TuningOverrides = dict[str, dict[str, int]]  # parameters by algorithm


def build_tuning_overrides(processing: Processing) -> TuningOverrides:
    overrides = {}
    if not processing.adaptive_contrast:
        overrides["rpi.contrast"] = {"ce_enable": 0}
    if not processing.adaptive_lens_shading:
        overrides["rpi.alsc"] = {"n_iter": 0}  # the calibrated correction remains
    return overrides


class Tuning:
    """The stock tuning with `overrides`, in a temporary directory that lasts as long as this object."""

    def __init__(self, overrides: TuningOverrides) -> None:
        self.overrides = overrides
        self._directory = tempfile.TemporaryDirectory(prefix="raspireader-tuning-") if overrides else None
        self._files: list[Path] = []
        if self._directory:
            for source_directory in [*map(Path, _INITIAL_SEARCH_PATH), *STOCK_DIRECTORIES]:
                for source in source_directory.glob("rpi/*/*.json"):
                    self._copy_file(source, Path(self._directory.name, source.relative_to(source_directory)))

    @property
    def is_intact(self) -> bool:
        """False if a cleaner of old temporary files removed one. libcamera would then load the stock file."""
        return not self.overrides or (bool(self._files) and all(path.exists() for path in self._files))

    def invalidate(self) -> None:
        self._files.clear()

    def supports_sensor(self, platform: str, model: str) -> bool:
        names = {f"{model}.json", f"{model}_mono.json"}
        return not self.overrides or any(
            path.parent.name == platform and path.name in names for path in self._files
        )

    def export_search_path(self) -> None:
        """Set the environment for the next camera manager that starts."""
        if directories := ([self._directory.name] if self._directory else []) + _INITIAL_SEARCH_PATH:
            os.environ[_SEARCH_PATH_VARIABLE] = ":".join(directories)
        else:
            os.environ.pop(_SEARCH_PATH_VARIABLE, None)
        if self.overrides:
            os.environ.pop("LIBCAMERA_RPI_TUNING_FILE", None)  # it would take precedence

    def _copy_file(self, source: Path, target: Path) -> None:
        if target in self._files:
            return
        try:
            tuning = json.loads(source.read_bytes())
            # Version 1 is a single table of algorithms.
            for algorithms in tuning.get("algorithms", [tuning]):
                for name in algorithms.keys() & self.overrides:
                    algorithms[name] |= self.overrides[name]
        except (OSError, ValueError, AttributeError, TypeError):
            return  # it may be for another sensor; `supports_sensor` is false for its own
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(json.dumps(tuning))
        self._files.append(target)
