"""Validate that a model may be served with the configured reader."""

import numpy as np

from raspireader_pad.config import Config
from raspireader_pad.errors import ModelError, UnscorableError
from raspireader_pad.imaging.validation import validate_input
from raspireader_pad.presentation import Meta, Presentation
from raspireader_pad.profile import CameraSettings, Profile, describe_processing_difference
from raspireader_pad.readers.configuration import get_profile_path, is_camera_reader, read_profile
from raspireader_pad.scoring.fitness import MAX_APCER, is_apcer_acceptable
from raspireader_pad.scoring.fusion import fuse_scores
from raspireader_pad.scoring.manifest import Manifest
from raspireader_pad.scoring.reader_identity import describe_reader_difference
from raspireader_pad.verdict import Level

_MAX_EXPOSURE_RATIO = 1.1


def validate_model(config: Config, manifest: Manifest, digest: str) -> None:
    """Raise `ModelError` if the model may not be served with `config`."""
    validate_compatibility(config, manifest)
    if config.press != "on_request" and manifest.press is None:
        raise ModelError(f'press = "{config.press}" needs a model with a press member; {digest} has none')
    if not is_camera_reader(config.reader):
        return
    if manifest.simulated and not config.allow_simulated:
        raise ModelError(
            "the model was trained on simulated data and is not valid for real fingers;"
            " install a model trained for this reader, or pass --allow-simulated"
        )
    if config.accept_model == digest:
        return
    if message := _find_apcer_error(manifest, config.level) or _find_capture_settings_error(config, manifest):
        raise ModelError(f'{message}; to override, set accept_model = "{digest}" in the configuration')


def validate_compatibility(config: Config, manifest: Manifest) -> None:
    """Raise `ModelError` for the defects that no setting overrides.

    These are: no view for the matcher's image, fusion that overflows, and inputs that the cameras lack.
    """
    if not {"ftir", "processed"} & set(manifest.inputs):
        raise ModelError(
            "serving needs a model with the ftir or processed view, for the matcher's image;"
            f" this model's views are {list(manifest.inputs)}"
        )
    _validate_fusion(manifest)
    profile = _read_camera_profile(config)
    if not (profile and profile.views):  # the reader itself reports missing geometry
        return
    rng = np.random.default_rng(0)
    frames = {
        view: rng.integers(0, 256, (*geometry.size[::-1], 3), np.uint8)
        for view, geometry in profile.views.items()
    }
    presentation = Presentation(frames, Meta(profile=profile))
    try:
        validate_input(presentation, manifest.inputs, manifest.profile and profile)
    except UnscorableError as error:
        raise ModelError(f"the model is incompatible with this reader: {error}") from error


def find_retraining_reason(manifest: Manifest) -> str | None:
    """Return why a model that may be served should nevertheless be trained again, if it should."""
    if manifest.trained_format == 1 and manifest.members and not manifest.simulated:
        return "was trained in format 1, whose recipe accepts many spoofs of new materials, or with noise"
    return None


def _find_apcer_error(manifest: Manifest, level: Level) -> str | None:
    point = manifest.get_operating_point(level)
    if is_apcer_acceptable(apcer := point.apcer):
        return None
    actual = "unmeasured" if apcer is None else f"{apcer.value:.1%}, above the limit of {MAX_APCER:.0%}"
    material = f" for {point.worst_material!r}" if point.worst_material else ""
    return f"at level {level}, the model's APCER (the fraction of spoofs accepted){material} is {actual}"


def _find_capture_settings_error(config: Config, manifest: Manifest) -> str | None:
    """Compare the reader, processing, exposure and colour gains with those of the measured error rates."""
    if not (manifest.profile and (profile := _read_camera_profile(config))):
        return None
    if difference := describe_processing_difference(manifest.profile, profile):
        return f"the model must be trained again for this profile: {difference}"
    if difference := describe_reader_difference(manifest.profile, profile):
        return (
            f"the model was made for another reader ({difference});"
            " collect about 10 people on this reader, and run `raspireader-pad calibrate`"
        )
    for view, actual in profile.cameras.items():
        if not (expected := manifest.profile.cameras.get(view)):
            continue
        ratios = np.divide(_compute_exposure_factors(actual), _compute_exposure_factors(expected))
        if np.abs(np.log(ratios)).max() > np.log(_MAX_EXPOSURE_RATIO):
            return (
                f"the model must be recalibrated: the {view} camera has {_format_exposure(actual)},"
                f" expected {_format_exposure(expected)} (tolerance {_MAX_EXPOSURE_RATIO - 1:.0%})"
            )
    return None


def _compute_exposure_factors(camera: CameraSettings) -> tuple[float, ...]:
    return camera.exposure_us * camera.gain, *camera.colour_gains


def _format_exposure(camera: CameraSettings) -> str:
    return (
        f"exposure_us {camera.exposure_us}, gain {camera.gain:g} and colour_gains {list(camera.colour_gains)}"
    )


def _read_camera_profile(config: Config) -> Profile | None:
    path = get_profile_path(config.state_dir)
    return read_profile(path) if is_camera_reader(config.reader) and path.exists() else None


def _validate_fusion(manifest: Manifest) -> None:
    extreme_scores = np.outer([-1, 1], np.full(len(manifest.members), float(np.finfo(np.float32).max)))
    try:
        with np.errstate(over="raise", invalid="raise", divide="raise"):
            fuse_scores(manifest, extreme_scores)
    except ArithmeticError as error:
        raise ModelError(
            f"the model's threshold ({manifest.threshold:g}) or its members' means, standard deviations"
            f" or weights give no finite score: {error}"
        ) from error
