"""The directory `OUT.training`, which holds the crop cache, checkpoints and diagnostics of a run."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.errors import PadError
from raspireader_pad.filesystem import FileLock
from raspireader_pad.training.distributed import SINGLE_CPU_PROCESS, ProcessGroup

log = logging.getLogger(__name__)


def get_training_directory(output_directory: Path) -> Path:
    return Path(f"{output_directory.resolve()}.training")


@contextmanager
def open_workspace(
    output_directory: Path,
    samples: Sequence[Sample],
    settings: object,
    process_group: ProcessGroup = SINGLE_CPU_PROCESS,
) -> Iterator[Path]:
    """Lock and yield this node's work directory.

    It contains fingerprint crops, so it is deleted on success and on `PadError`. Any other exception
    leaves it in place, and a run with the same `samples` and `settings` resumes from it.
    """
    training_directory = get_training_directory(output_directory)
    node_directory = training_directory / f"resume-{process_group.node_rank}"
    work_directory = node_directory / _compute_cache_key(samples, settings)
    lock_path = node_directory / "lock"
    with ExitStack() as stack:
        if process_group.is_local_main:
            training_directory.mkdir(0o700, parents=True, exist_ok=True)
            node_directory.mkdir(0o700, exist_ok=True)
            if not stack.enter_context(FileLock(lock_path)).acquire():
                raise PadError(f"another run is already training {output_directory}: {lock_path} is locked")
            if work_directory.exists():
                log.info("Resuming the interrupted run")
            for stale_directory in set(node_directory.glob("*/")) - {work_directory, lock_path}:
                log.info("Discarding the interrupted run, because the data or settings have changed")
                shutil.rmtree(stale_directory)
            work_directory.mkdir(exist_ok=True)
        try:
            yield work_directory
        except PadError:
            _remove_node_directory(node_directory, process_group)
            raise
        except BaseException:
            log.warning(
                "Run the same command to resume. Until then, %s contains fingerprint crops.", node_directory
            )
            raise
        _remove_node_directory(node_directory, process_group)


def _remove_node_directory(node_directory: Path, process_group: ProcessGroup) -> None:
    if process_group.is_local_main:
        shutil.rmtree(node_directory)
        if not any(node_directory.parent.iterdir()):
            node_directory.parent.rmdir()


def _compute_cache_key(samples: Sequence[Sample], settings: object) -> str:
    """Hash everything that the crops and checkpoints depend on: package version, settings and data."""
    hasher = hashlib.sha256(ascii((version("raspireader-pad"), settings)).encode())
    for sample in samples:
        files = sorted(sample.path.iterdir()) if sample.path.is_dir() else [sample.path]
        file_stats = [
            (stat.st_size, stat.st_mtime_ns) for stat in (file.stat() for file in files if file.exists())
        ]
        hasher.update(ascii((sample.path.resolve(), sample.meta, file_stats)).encode())
    return hasher.hexdigest()[:16]
