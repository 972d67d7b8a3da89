"""Select the still members and their weights from out-of-fold z-scores."""

from collections.abc import Sequence

import numpy as np

from raspireader_pad.evaluation.metrics import teer
from raspireader_pad.scoring.fusion import FloatArray, apply_logistic
from raspireader_pad.scoring.levels import BoolArray
from raspireader_pad.scoring.manifest import Member

_CHANCE_TEER = 0.4  # a member at or above it is near chance

_MIN_MATERIAL_COUNT = 20  # below it, a material's TEER is too noisy to select a member by
# A member joins the two-class evidence if its TEER is at most this multiple of the best, plus a margin.
# The margin is wide for two-class members: a few spoofs cannot rank them, and they complement each other.
_MAX_TEER_RATIO, _TWO_CLASS_MARGIN, _ONE_CLASS_MARGIN = 2.0, 0.2, 0.05
_L2_PENALTY = 0.01


def fit_two_class_weights(members: Sequence[Member], live: FloatArray, spoof: FloatArray) -> FloatArray:
    """Return weights that sum to 1. `live` and `spoof` are z-scores, with a column for each member.

    Without spoofs, or if every member is near chance, the members' current weights keep their ratios.
    """
    teers = np.array([teer(*columns) or 0 for columns in zip(live.T, spoof.T, strict=True)])
    margins = np.where([member.one_class for member in members], _ONE_CLASS_MARGIN, _TWO_CLASS_MARGIN)
    is_selected = (teers < _CHANCE_TEER) & (teers <= _MAX_TEER_RATIO * teers.min() + margins)
    is_selected &= [member.may_veto or not member.one_class for member in members]
    # Half of the weight is shared equally, so a weaker one-class member would dilute the two-class ones.
    is_two_class = np.array([not member.one_class for member in members])
    is_selected &= is_two_class | (teers < teers[is_two_class].min(initial=_CHANCE_TEER))
    if not len(spoof) or not is_selected.any():
        return _normalize_weights(np.array([member.weight for member in members], float))
    fitted = np.zeros(len(members))
    fitted[is_selected] = _normalize_weights(
        _fit_logistic_weights(live[:, is_selected], spoof[:, is_selected])
    )
    # Regression favours the member that suits the known materials, but members miss different new ones.
    return (fitted + _normalize_weights(is_selected.astype(float))) / 2


def select_live_only_weights(
    members: Sequence[Member], z_scores: FloatArray, live_mask: BoolArray, material_masks: list[BoolArray]
) -> FloatArray:
    """Return each member's fixed live-only weight, or 0 if it is near chance on every known material.

    They are not fitted, because known materials say little about the unknown ones that they exist for.
    """
    is_candidate = np.array([member.one_class and member.may_veto for member in members])
    weights = is_candidate * np.array([member.live_only_weight for member in members], float)
    if not weights.any():  # a format 1 model has none
        weights = is_candidate.astype(float)
    if not material_masks:
        return weights
    masks = [np.any(material_masks, axis=0), *(m for m in material_masks if m.sum() >= _MIN_MATERIAL_COUNT)]
    best_teers = np.array(
        [min(teer(column[live_mask], column[mask]) or 0 for mask in masks) for column in z_scores.T]
    )
    selected = weights * (best_teers < _CHANCE_TEER)
    if not selected.any():  # something must still reject input that resembles neither class
        selected[weights.argmax()] = weights.max()
    return selected


def _normalize_weights(weights: FloatArray) -> FloatArray:
    return weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))


def _fit_logistic_weights(live: FloatArray, spoof: FloatArray) -> FloatArray:
    """Fit class-balanced logistic regression with non-negative weights, by projected gradient descent."""
    # Clip outliers, which are rejected anyway and would dominate the gradient.
    features = np.clip(np.concatenate([live, spoof]), -8, 8)
    is_spoof = np.arange(len(features)) >= len(live)
    sample_weights = np.where(is_spoof, 0.5 / len(spoof), 0.5 / len(live))
    design = np.column_stack([features - sample_weights @ features, np.ones(len(features))])
    step_size = 1 / (np.linalg.eigvalsh(design.T * sample_weights @ design)[-1] / 4 + _L2_PENALTY)
    weights = np.zeros(design.shape[1])
    for _ in range(1500):
        weights -= step_size * (design.T @ (sample_weights * (apply_logistic(design @ weights) - is_spoof)))
        weights[:-1] = np.maximum(0, weights[:-1] * (1 - step_size * _L2_PENALTY))
    return weights[:-1]
