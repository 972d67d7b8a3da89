"""The `framing` field of a view's geometry, and its migration from the version 1 text form."""

import msgspec
import pytest
import tomli_w
from msgspec.structs import replace

from raspireader_pad import load_presentation
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import ConfigError
from raspireader_pad.profile import CameraSettings, Profile, reference_profile
from raspireader_pad.readers.camera_reader import require_geometry
from raspireader_pad.readers.configuration import read_profile, write_profile
from raspireader_pad.simulation import simulate

LEGACY_FRAMINGS = {
    "sensor_size [1296, 972], window whole, flip none": {},
    "sensor_size [2592, 1944], window [0, 8, 1600, 1200], flip both": {
        "sensor_size": (2592, 1944),
        "window": (0, 8, 1600, 1200),
        "flip": "both",
    },
}


def create_profile(**camera_options):
    profile = reference_profile(500)
    geometry = profile.views["ftir"]
    camera = CameraSettings(id="ftir", size=geometry.size, **camera_options)
    return replace(
        profile, views={"ftir": replace(geometry, framing=camera.framing)}, cameras={"ftir": camera}
    )


def serialize_profile(profile, framing):
    """Return `profile` as built-in types without nulls, with `framing` as the stored value."""
    table = msgspec.to_builtins(profile)
    table["views"]["ftir"]["framing"] = framing
    table["cameras"]["ftir"] = {
        key: value for key, value in table["cameras"]["ftir"].items() if value is not None
    }
    return table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.toml"


@pytest.mark.parametrize(("text", "camera_options"), LEGACY_FRAMINGS.items())
def test_legacy_text_decodes_to_equal_profile(path, text, camera_options):
    expected = create_profile(**camera_options)
    table = serialize_profile(expected, text)
    path.write_text(tomli_w.dumps(table))
    assert read_profile(path) == expected
    assert msgspec.json.decode(msgspec.json.encode(table), type=Profile) == expected
    require_geometry(read_profile(path))


@pytest.mark.parametrize(("text", "camera_options"), LEGACY_FRAMINGS.items())
def test_legacy_text_in_meta_json_is_migrated(tmp_path, text, camera_options):
    expected = create_profile(**camera_options)
    save_presentation(simulate(7, subject=1, profile=expected), tmp_path / "capture")
    meta_path = tmp_path / "capture" / "meta.json"
    meta = msgspec.json.decode(meta_path.read_bytes())
    meta_path.write_bytes(msgspec.json.encode(meta | {"profile": serialize_profile(expected, text)}))
    assert load_presentation(tmp_path / "capture").meta.profile == expected


@pytest.mark.parametrize("camera_options", LEGACY_FRAMINGS.values())
def test_framing_round_trips_as_a_table(path, camera_options):
    expected = create_profile(**camera_options)
    write_profile(path, expected)
    assert "[views.ftir.framing]" in path.read_text()
    assert read_profile(path) == expected


def test_empty_legacy_text_means_unknown_framing():
    profile = msgspec.convert(serialize_profile(create_profile(), ""), Profile)
    assert profile.views["ftir"].framing is None
    require_geometry(profile)


def test_migrated_framing_detects_changed_camera_settings():
    table = serialize_profile(create_profile(flip="vertical"), next(iter(LEGACY_FRAMINGS)))
    with pytest.raises(ConfigError, match=r"measured with .*flip none, and it now has .*flip vertical"):
        require_geometry(msgspec.convert(table, Profile))


@pytest.mark.parametrize(
    ("framing", "message"),
    [
        ("unknown", "framing is 'unknown'"),
        ("sensor_size [1296], window whole, flip none", "is invalid"),
        ("sensor_size [1296,, 972], window whole, flip none", "is invalid"),
        ("sensor_size [1296, 972], window whole, flip diagonal", "is invalid"),
        ({"sensor_size": [1296, 972], "flp": "both"}, "did you mean 'flip'"),
    ],
)
def test_invalid_framing_is_rejected(path, framing, message):
    path.write_text(tomli_w.dumps(serialize_profile(create_profile(), framing)))
    with pytest.raises(ConfigError, match=message):
        read_profile(path)
