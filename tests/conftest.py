import fcntl
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"  # no test may depend on a download
# Spinning OpenMP threads make training several times slower when test workers share the cores.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# A shell starts background jobs with SIGINT ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOWEST_FILES = ("training/test_pipeline.py", "experiments/test_still.py", "setup/test_page_lifecycle.py")


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker runs alone at the end."""
    items.sort(key=lambda item: not item.path.as_posix().endswith(SLOWEST_FILES))


def pytest_runtest_call():
    # pytest attaches its handlers to this logger, and PyTorch then serialises every step of an export.
    logging.getLogger("torch.__trace").handlers.clear()


class ArtifactCache:
    """Files that are slow to create, shared by the pytest-xdist workers of one run."""

    def __init__(self, directory):
        self.directory = directory

    def get_or_create(self, name, create_artifact):
        """Return the path of the artifact `name`, calling `create_artifact(path)` if it does not exist."""
        path = self.directory / name
        with (self.directory / f"{name}.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not path.exists():
                create_artifact(path)
        return path


@pytest.fixture(scope="session")
def shared_artifacts(tmp_path_factory, worker_id):
    base_directory = tmp_path_factory.getbasetemp()
    return ArtifactCache(base_directory if worker_id == "master" else base_directory.parent)


@pytest.fixture(scope="session")
def cli():
    """A function that runs the program in a subprocess and asserts that its exit status is `status`."""

    def run_cli(*arguments, status=0, **options):
        command = [sys.executable, "-m", "raspireader_pad", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_cli


@pytest.fixture(scope="session")
def dataset(shared_artifacts):
    """Six simulated subjects at 500 ppi: 24 live presentations, and two spoofs of each material."""
    from raspireader_pad.simulation import write_dataset

    return shared_artifacts.get_or_create(
        "data", lambda directory: write_dataset(directory, subjects=6, seed=1, ppi=500)
    )


@pytest.fixture(scope="session")
def model_dir(cli, dataset, shared_artifacts, tmp_path_factory):
    """A model trained briefly on `dataset`, with the default members, but `patches` for `backbone`.

    Set PAD_TEST_MODEL to the directory of such a model to skip the training.
    """
    if pretrained_directory := os.environ.get("PAD_TEST_MODEL"):
        return Path(pretrained_directory)
    recipe_path = tmp_path_factory.mktemp("recipe") / "brief.toml"
    recipe_path.write_text(
        'members = ["gan", "minutiae_gan", "vae", "patches", "shapes", "texture"]\n'
        "keep_all_members = true\nepochs = 4\nbatch_size = 8\npatch_steps = 100\n"
    )
    return shared_artifacts.get_or_create(
        "model", lambda directory: cli("train", dataset, "--out", directory, "--recipe", recipe_path)
    )


@pytest.fixture(scope="session")
def prints(dataset, model_dir, tmp_path_factory):
    """`dataset` as a conventional sensor saves it: one grey image each, with metadata only in the paths."""
    import cv2

    from raspireader_pad import Detector
    from raspireader_pad.datasets.finding import find_labelled_samples

    directory, detector = tmp_path_factory.mktemp("prints"), Detector(model_dir)
    for sample in find_labelled_samples(dataset):
        path = directory / ("Live" if sample.meta.label == "live" else "Fake") / f"{sample.path.name}.png"
        path.parent.mkdir(exist_ok=True)
        cv2.imwrite(str(path), detector.preprocess(sample.load()).processed_image)
    return directory
