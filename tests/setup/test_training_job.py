import shutil

import pytest
from support.reader import wait_until

from raspireader_pad.errors import PadError
from raspireader_pad.setup.training_job import TrainingJob


def test_run_is_found_and_cancelled_by_a_later_instance(dataset, tmp_path):
    directory = shutil.copytree(dataset, tmp_path / "captures")
    TrainingJob(directory).start_training(None)
    job = TrainingJob(directory)
    try:
        wait_until(lambda: job.get_status().log)
        assert job.get_status().state == "running"
        with pytest.raises(PadError, match="already running"):
            job.start_training(None)
        with pytest.raises(PadError, match="being trained"):
            job.delete_crops()
    finally:
        job.cancel_training()
    assert job.get_status().state == "idle"
    assert list(tmp_path.iterdir()) == [directory]


def test_failed_run_reports_the_error_of_train(tmp_path):
    job = TrainingJob(tmp_path / "captures")
    job.start_training("missing.toml")
    wait_until(lambda: not job.is_running())
    status = job.get_status()
    assert status.state == "failed"
    assert status.error.startswith("unknown recipe 'missing.toml'")
