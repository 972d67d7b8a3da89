"""Decide whether two profiles describe the same reader, the same settings, or the same build."""

import hashlib
import secrets
from pathlib import Path

from raspireader_pad.profile import (
    REFERENCE_NAME,
    Profile,
    compute_registration_shift,
    describe_processing_difference,
    normalize_cameras,
)

SERIAL_NUMBER_PATH = Path("/sys/firmware/devicetree/base/serial-number")
_BOARD_ID_LENGTH = 12
_MAX_REGISTRATION_SHIFT_PX = 20  # 1 mm, about the repeatability of positioning the calibration target


def derive_board_id(profile: Profile) -> str:
    """Return the `board_id` to save with a geometry that was just measured.

    It hashes the board's serial number, because a cloned card copies the host name and the profile.
    """
    if SERIAL_NUMBER_PATH.exists():
        return hashlib.sha256(SERIAL_NUMBER_PATH.read_bytes()).hexdigest()[:_BOARD_ID_LENGTH]
    return profile.board_id or secrets.token_hex(_BOARD_ID_LENGTH // 2)


def describe_reader_difference(expected: Profile, actual: Profile) -> str | None:
    """Return why `actual` is another reader than `expected`, or None if nothing shows that it is."""
    if expected.name == REFERENCE_NAME and not expected.cameras:  # nominal geometry, of no specific reader
        return None
    if expected.board_id and actual.board_id:
        if expected.board_id == actual.board_id:
            return None
        return f"board_id is {actual.board_id!r}, expected {expected.board_id!r}"
    if expected.name != actual.name:
        return f"the profile's name is {actual.name!r}, expected {expected.name!r}"
    # Host names repeat, so geometry decides too. Without any id it does not: version 1 kept serving a
    # model after its reader was measured again, and an upgrade must not stop that reader.
    if (expected.board_id or actual.board_id) and not _is_same_geometry(expected, actual):
        return f"the geometry differs by more than {_MAX_REGISTRATION_SHIFT_PX} px"
    return None


def describe_build_difference(expected: Profile, actual: Profile) -> str | None:
    """Return a difference that can change the texture of spoofs without showing in live scores."""
    for view, camera in actual.cameras.items():
        if (expected_camera := expected.cameras.get(view)) and (
            camera.sensor_size != expected_camera.sensor_size
        ):
            return (
                f"cameras.{view}.sensor_size is {list(camera.sensor_size)},"
                f" expected {list(expected_camera.sensor_size)}"
            )
    return describe_processing_difference(expected, actual)


def is_same_setup(old_profile: Profile, new_profile: Profile) -> bool:
    """Return whether two profiles describe one reader with the same settings, up to measurement error."""
    return (
        (old_profile.name == new_profile.name or bool(old_profile.board_id and new_profile.board_id))
        and not describe_reader_difference(old_profile, new_profile)
        and not describe_processing_difference(old_profile, new_profile)
        and normalize_cameras(old_profile) == normalize_cameras(new_profile)
        and old_profile.platen_size == new_profile.platen_size
        and old_profile.views.keys() == new_profile.views.keys()
        and _is_same_geometry(old_profile, new_profile)
    )


def _is_same_geometry(old_profile: Profile, new_profile: Profile) -> bool:
    return all(
        compute_registration_shift(geometry, new_profile.views[view], old_profile.platen_size)
        <= _MAX_REGISTRATION_SHIFT_PX
        for view, geometry in old_profile.views.items()
        if view in new_profile.views
    )
