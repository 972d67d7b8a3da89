"""Explain a verdict with member scores and images. The images show the print, so they are personal data."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from raspireader_pad.imaging.preprocessing import PreprocessedPresentation
from raspireader_pad.imaging.specs import REGION_WINDOW_SIDE
from raspireader_pad.imaging.transforms import Points, build_mosaic
from raspireader_pad.presentation import Image, Presentation
from raspireader_pad.profile import PLATEN_PPI
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.scoring.fusion import FloatArray, evidence_to_score, scores_to_evidence
from raspireader_pad.scoring.manifest import Member
from raspireader_pad.scoring.press import preprocess_clip
from raspireader_pad.verdict import Result, Verdict

_GREEN, _BLUE, _RED = (60, 170, 0), (230, 120, 0), (30, 30, 230)
_MAX_PRESS_FRAMES = 8
_HEATMAP_MAX_Z_SCORE = 3.0  # the overlay saturates here


def summarize_members(detector: Detector, result: Result) -> dict[str, dict[str, object]]:
    """Return the view, score, weights and veto score of each member that scored `result`."""
    manifest = detector.model.manifest
    rows = [
        (member.name, str(member.crop.view), member.weight, member.live_only_weight, member.veto_z_score)
        for member in manifest.members
    ]
    if manifest.press:
        rows.append((manifest.press.name, "press", manifest.press.weight, 0.0, None))
    return {
        name: {
            "view": view,
            "score": result.scores[name],
            "weight": weight,
            "live_only_weight": live_only_weight,
            "veto_at": veto_z_score and float(evidence_to_score(veto_z_score)),
        }
        for name, view, weight, live_only_weight, veto_z_score in rows
        if name in result.scores
    }


@dataclass(frozen=True)
class RankedMember:
    name: str
    score: float
    weight_fraction: float  # of the total weight, as in the evaluation report
    is_live_only: bool  # it counts in the live-only evidence, or can veto
    is_cause: bool  # of a `spoof` verdict


def rank_members(detector: Detector, result: Result) -> list[RankedMember]:
    """Return the members that scored `result`: first those that caused a rejection, then by weight."""
    manifest = detector.model.manifest
    members = [member for member in manifest.members if member.name in result.scores]
    weights = {member.name: 1.0 if manifest.fusion == "mean" else member.weight for member in members}
    fractions = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    if (press := manifest.press) and press.name in result.scores:
        fractions = {name: fraction * (1 - press.weight) for name, fraction in fractions.items()}
        fractions[press.name] = press.weight if members else 1.0
    causes = (
        _find_causes(members, fractions, result) if result.verdict is Verdict.SPOOF and fractions else set()
    )
    live_only_names = {member.name for member in members if member.live_only_weight or member.veto_z_score}
    ranked = [
        RankedMember(name, result.scores[name], fraction, name in live_only_names, name in causes)
        for name, fraction in fractions.items()
    ]
    return sorted(ranked, key=lambda member: (not member.is_cause, -member.weight_fraction, -member.score))


def _find_causes(members: list[Member], weights: dict[str, float], result: Result) -> set[str]:
    """Return the members that vetoed, or else those that gave at least half as much evidence as any."""
    z_scores = {name: float(scores_to_evidence(score)) for name, score in result.scores.items()}
    if result.detail:  # which names a veto
        if names := {
            member.name for member in members if z_scores[member.name] >= (member.veto_z_score or np.inf)
        }:
            return names
        weights = {member.name: member.live_only_weight for member in members}
    contributions = {name: weight * z_scores[name] for name, weight in weights.items() if weight}
    largest = max(contributions.values(), default=0.0)
    return {name for name, value in contributions.items() if value >= min(largest, largest / 2)}


def render_explanation_images(detector: Detector, presentation: Presentation) -> dict[str, Image]:
    """Render the region, each member's input, and evidence heatmaps. Raises `UnscorableError`."""
    manifest = detector.model.manifest
    images = _render_still_images(detector, presentation) if manifest.members else {}
    if manifest.press and presentation.press:
        frames = np.concatenate(preprocess_clip(presentation, manifest.press, None).runs)
        frame_indices = np.unique(np.linspace(0, len(frames) - 1, _MAX_PRESS_FRAMES).astype(int))
        images["frames-press"] = np.hstack(list(frames[frame_indices]))
    return images


def _render_still_images(detector: Detector, presentation: Presentation) -> dict[str, Image]:
    preprocessed, members = detector.preprocess(presentation), detector.model.manifest.members
    images = {"region": _render_region(preprocessed)}
    weighted_maps = []
    for member in members:
        crops = preprocessed.get_crops(member.crop)
        images[f"crops-{member.name}"] = build_mosaic(crops)
        logits = detector.networks[member.name].compute_logits(crops)
        z_score_map = _interpolate_z_scores(preprocessed, member, logits)
        weighted_maps.append(member.weight * z_score_map)
        if member.crop.count > 1:
            images[f"map-{member.name}"] = _render_heatmap(preprocessed, z_score_map)
    total_weight = sum(member.weight for member in members)
    images["score-map"] = _render_heatmap(preprocessed, sum(weighted_maps) / total_weight)
    return images


def _render_region(preprocessed: PreprocessedPresentation) -> Image:
    image = np.dstack([preprocessed.processed_image] * 3)
    contact_mask = preprocessed.contact_mask.astype(np.uint8)
    contours, _ = cv2.findContours(contact_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(image, contours, -1, _GREEN, 2)
    centre, half_side = preprocessed.region_centre, REGION_WINDOW_SIDE / 2
    cv2.rectangle(image, _round_point(centre - half_side), _round_point(centre + half_side), _BLUE, 2)
    return image


def _interpolate_z_scores(
    preprocessed: PreprocessedPresentation, member: Member, logits: NDArray[np.float32]
) -> FloatArray:
    """Return the member's z-score at each platen pixel, as a Gaussian-weighted mean over its crops."""
    sigma_px = member.crop.side * PLATEN_PPI / member.crop.ppi / 3
    centres = preprocessed.get_crop_centres(member.crop)
    row_weights, column_weights = (
        np.exp(-0.5 * ((np.arange(extent) - centres[:, axis, None]) / sigma_px) ** 2)
        for extent, axis in zip(preprocessed.processed_image.shape, (1, 0), strict=True)
    )
    z_scores = (logits - member.live_mean) / member.live_std
    return (row_weights.T * z_scores) @ column_weights / (row_weights.T @ column_weights + 1e-3)


def _render_heatmap(preprocessed: PreprocessedPresentation, z_scores: FloatArray | float) -> Image:
    alpha = (0.6 * np.clip(z_scores / _HEATMAP_MAX_Z_SCORE, 0, 1) * preprocessed.contact_mask)[..., None]
    return (preprocessed.processed_image[..., None] * (1 - alpha) + alpha * _RED).round().astype(np.uint8)


def _round_point(point: Points) -> tuple[int, int]:
    return round(point[0]), round(point[1])
