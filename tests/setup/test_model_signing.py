"""The setup page's Train and Install steps on a reader with `model_keys`."""

import re
import shlex
import shutil

import pytest

from raspireader_pad.config import load_config
from raspireader_pad.errors import ModelError
from raspireader_pad.scoring.model import Model, locate_model
from raspireader_pad.scoring.signatures import create_signing_key
from raspireader_pad.scoring.store import ModelStore
from raspireader_pad.setup import model_controller


@pytest.fixture
def controller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public_path, _ = create_signing_key(tmp_path / "KEY")
    config_path = tmp_path / "config.toml"
    config_path.write_text(
        f'state_dir = "{tmp_path}/state"\nallow_simulated = true\nmodel_keys = ["{public_path}"]\n'
    )
    return model_controller.ModelController(
        load_config(config_path), config_path, tmp_path / "my captures", None, "pi@reader.local"
    )


def test_unsigned_candidate_installs_after_the_command_in_the_error(controller, in_process_cli, tmp_path):
    shutil.copytree(locate_model("demo", tmp_path), controller.job.model_directory)
    digest = Model.read(controller.job.model_directory).digest
    with pytest.raises(ModelError, match="is not signed") as error:
        controller.install_candidate(digest)
    assert not ModelStore(tmp_path / "state").list_models()

    [arguments] = re.findall(r"`sudo raspireader-pad (.+)`", str(error.value))
    in_process_cli(*shlex.split(arguments))
    assert controller.install_candidate(digest).digest == digest


def test_workstation_commands_sign_the_model_before_copying_it(controller, monkeypatch):
    monkeypatch.setattr(model_controller, "has_training_extra", lambda: False)
    assert controller.describe_models()["commands"][2:4] == [
        "raspireader-pad model sign site-model --key KEY.pem",
        "scp -r site-model pi@reader.local:",
    ]
