"""Run `train` on a collection in a detached process, which outlives the page, the SSH session and `setup`.

All state is in the directory `COLLECTION.candidate`, so a later `setup` finds the run and its model.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from msgspec import Struct

from raspireader_pad.errors import PadError
from raspireader_pad.filesystem import FileLock

_TRAINING_MODULES = ("torch", "timm", "onnx", "onnxscript", "sklearn")
_OFFLINE_RECIPE = 'members = ["patches", "shapes", "casts", "texture"]\n'
_PROGRESS_PATTERN = re.compile(r"(?P<stage>[^:]+): (?P<completed>\d+)/(?P<total>\d+)")  # of `track_progress`
_TERMINATION_TIMEOUT_S = 10.0
_MAX_LOG_LINES = 40


class TrainingStatus(Struct, frozen=True):
    state: Literal["idle", "running", "finished", "failed"]
    stage: str = ""
    fraction: float | None = None  # of the stage
    elapsed_s: int = 0
    error: str | None = None
    log: list[str] = []


def has_training_extra() -> bool:
    return all(map(find_spec, _TRAINING_MODULES))


class TrainingJob:
    """The process inherits the lock on `train.log`, so the lock is held exactly as long as it runs."""

    def __init__(self, collection_directory: Path) -> None:
        self._collection_directory = collection_directory.resolve()
        self._directory = Path(f"{self._collection_directory}.candidate")
        self.model_directory = self._directory / "model"
        self._log_path, self._pid_path = self._directory / "train.log", self._directory / "pid"
        self._mutex = threading.RLock()  # otherwise one thread's test of the lock looks like a run to another

    def start_training(self, recipe: str | None) -> None:
        """Replace the previous result. If `recipe` is None, train the members that need no download."""
        with self._mutex:
            self._directory.mkdir(0o700, exist_ok=True)
            with FileLock(self._log_path) as lock:
                if not lock.acquire():
                    raise PadError("training is already running")
                if recipe is None:
                    recipe = str(self._directory / "offline.toml")
                    Path(recipe).write_text(_OFFLINE_RECIPE)
                shutil.rmtree(self.model_directory, ignore_errors=True)
                arguments = [
                    str(self._collection_directory),
                    f"--out={self.model_directory}",
                    f"--recipe={recipe}",
                ]
                with self._log_path.open("w") as log_file:
                    process = subprocess.Popen(
                        # The daemon may be serving meanwhile. -P keeps the working directory off sys.path.
                        ["nice", sys.executable, "-P", "-m", "raspireader_pad", "train", *arguments],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        stderr=log_file,
                        pass_fds=[lock.fileno()],
                        start_new_session=True,
                    )
                self._pid_path.write_text(str(process.pid))
            threading.Thread(target=process.wait, daemon=True).start()

    def cancel_training(self) -> None:
        """Stop a run, and delete everything that it wrote."""
        if not self.is_running():
            return
        with FileLock(self._log_path) as lock:
            with suppress(ProcessLookupError):  # SIGTERM would first save checkpoints
                os.killpg(int(self._pid_path.read_text()), signal.SIGKILL)
            if not lock.acquire(_TERMINATION_TIMEOUT_S):
                raise PadError(f"training did not stop within {_TERMINATION_TIMEOUT_S:g} s; try again")
            with self._mutex:
                shutil.rmtree(self._directory, ignore_errors=True)

    def delete_crops(self) -> None:
        """Delete the fingerprint crops of an interrupted run. Raises `PadError` if one is running."""
        if self.is_running():
            raise PadError(
                f"a model is being trained on {self._collection_directory}; cancel it on the setup page"
            )
        with suppress(FileNotFoundError):
            shutil.rmtree(f"{self.model_directory}.training")

    def is_running(self) -> bool:
        with self._mutex:
            if not self._log_path.exists():
                return False
            with FileLock(self._log_path) as lock:
                return not lock.acquire()

    def get_status(self) -> TrainingStatus:
        with self._mutex:
            if not self._pid_path.exists():
                return TrainingStatus("idle")
            is_running = self.is_running()  # first, so that the log of an ended run is complete
            lines = self._log_path.read_text(errors="replace").splitlines()
            elapsed_s = round(time.time() - self._pid_path.stat().st_mtime)
        log = [line for line in lines if not _PROGRESS_PATTERN.fullmatch(line)][-_MAX_LOG_LINES:]
        if is_running:
            if lines and (match := _PROGRESS_PATTERN.fullmatch(lines[-1])):
                fraction = int(match["completed"]) / int(match["total"])
                return TrainingStatus("running", match["stage"], fraction, elapsed_s, log=log)
            stage = "Training" if any(line.startswith("Training") for line in lines) else "Preparing"
            return TrainingStatus("running", stage, None, elapsed_s, log=log)
        if self.model_directory.is_dir():
            return TrainingStatus("finished", log=log)
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        error = (
            errors[-1]
            if errors
            else "it was interrupted, perhaps by a restart or a lack of memory; train again to resume"
        )
        return TrainingStatus("failed", error=error, log=log)
