from contextlib import nullcontext
from pathlib import Path

import pytest
from msgspec.structs import replace

from raspireader_pad.config import Config
from raspireader_pad.errors import ModelError
from raspireader_pad.profile import ViewGeometry, build_similarity_transform
from raspireader_pad.readers.configuration import get_profile_path, write_profile
from raspireader_pad.scoring import reader_identity
from raspireader_pad.scoring.model import Model
from raspireader_pad.service.model_validation import validate_model

FORMAT_1_MANIFEST = Model.read(Path(__file__).parents[1] / "compatibility/version_1/model").manifest
PROFILE = FORMAT_1_MANIFEST.profile
MOVED_VIEWS = {
    view: ViewGeometry.from_matrix(
        geometry.size, build_similarity_transform(1, (0, 0), (30, 0)) @ geometry.matrix
    )
    for view, geometry in PROFILE.views.items()
}


@pytest.mark.parametrize(
    ("model_board_id", "reader_changes", "is_accepted"),
    [
        pytest.param("", {}, True, id="upgraded reader"),
        pytest.param("", {"views": MOVED_VIEWS}, True, id="measured again before the upgrade"),
        pytest.param("", {"board_id": "a"}, True, id="measured again after the upgrade"),
        pytest.param("a", {"board_id": "a", "name": "renamed", "views": MOVED_VIEWS}, True, id="same id"),
        pytest.param("a", {"board_id": "b"}, False, id="cloned card"),
        pytest.param("", {"name": "other"}, False, id="other name"),
        pytest.param("", {"board_id": "b", "views": MOVED_VIEWS}, False, id="same name and other geometry"),
    ],
)
def test_only_the_readers_own_model_is_served(model_board_id, reader_changes, is_accepted, tmp_path):
    manifest = replace(
        FORMAT_1_MANIFEST,
        profile=replace(PROFILE, board_id=model_board_id),
        levels={},
        apcer=replace(FORMAT_1_MANIFEST.apcer, value=0),
        simulated=False,
    )
    config = Config(state_dir=str(tmp_path))
    write_profile(get_profile_path(config.state_dir), replace(PROFILE, **reader_changes))
    with nullcontext() if is_accepted else pytest.raises(ModelError, match=r"another reader.*calibrate"):
        validate_model(config, manifest, "digest")
    validate_model(replace(config, accept_model="digest"), manifest, "digest")


def test_board_id_follows_the_board_and_not_the_card(monkeypatch, tmp_path):
    serial_number_path = tmp_path / "serial-number"
    monkeypatch.setattr(reader_identity, "SERIAL_NUMBER_PATH", serial_number_path)
    random_id = reader_identity.derive_board_id(PROFILE)
    assert random_id != reader_identity.derive_board_id(PROFILE)
    assert random_id == reader_identity.derive_board_id(replace(PROFILE, board_id=random_id))

    serial_number_path.write_bytes(b"10000000aaaaaaaa\0")
    profile = replace(PROFILE, board_id=reader_identity.derive_board_id(PROFILE))
    assert reader_identity.derive_board_id(PROFILE) == profile.board_id
    serial_number_path.write_bytes(b"10000000bbbbbbbb\0")
    assert reader_identity.derive_board_id(profile) != profile.board_id
