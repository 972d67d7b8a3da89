"""The figures of both papers, rendered as PNG."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.evaluation.metrics import FloatArray, det_curve, teer
from raspireader_pad.evaluation.protocols import get_material
from raspireader_pad.experiments.baselines import ScoredSample
from raspireader_pad.experiments.clip_features import CURVE_DESCRIPTOR, ClipGroup
from raspireader_pad.experiments.schema import ExperimentConfig
from raspireader_pad.imaging.segmentation import segment_region
from raspireader_pad.imaging.specs import build_region_crop_spec
from raspireader_pad.presentation import Image
from raspireader_pad.scoring.detector import Detector
from raspireader_pad.training.diagnostics import encode_figure

# (live scores, spoof scores), by group name and then by method.
ScoresByGroup = Mapping[str, Mapping[str, tuple[FloatArray, FloatArray]]]

_MARKERS = "sv^DPX<>"
_LINE_STYLES = ("-", "--", ":")
_DET_TICKS = np.array([0.005, 0.025, 0.05, 0.2, 0.5, 0.8])
_CURVE_LABELS = (
    "SSIM to the next frame",
    "Area, relative to peak",
    "Intensity, relative to peak",
    "Contour, relative to peak",
)


def plot_feature_embedding(scored_samples: Sequence[ScoredSample], config: ExperimentConfig) -> bytes:
    """One-class paper, figure 9: t-SNE of the discriminators' concatenated features."""
    features = np.stack(
        [np.concatenate(list(scored.discriminator_features.values())) for scored in scored_samples]
    )
    tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=config.seed)
    points = tsne.fit_transform(features)
    point_materials = [get_material(scored.sample) for scored in scored_samples]
    materials = sorted(set(point_materials), key=lambda material: material or "")
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    title = f"t-SNE of {features.shape[1]} discriminator features, Set 1 ({config.provenance})"
    axes.set(title=title, xticks=[], yticks=[])
    handles = []
    for index, material in enumerate(materials):
        style = {"marker": _MARKERS[index % len(_MARKERS)]} if material else {"color": "0.35"}
        x, y = points[[point_material == material for point_material in point_materials]].T
        handles.append(axes.scatter(x, y, s=26, alpha=0.8, **style))  # type: ignore[arg-type]
    labels = [_escape_mathtext(material or "live") for material in materials]
    figure.legend(handles, labels, loc="outside right center")
    return encode_figure(figure)


def plot_region_segmentation(detector: Detector, sample: Sample, config: ExperimentConfig) -> bytes:
    """One-class paper, figure 6: the stages of locating the region of interest. It shows a fingerprint."""
    presentation, inputs = sample.load(), detector.model.manifest.inputs
    view, preprocessed = min(inputs), detector.preprocess(presentation)
    frame = presentation.views[view]
    panels = {view: frame, **segment_region(frame, inputs[view].ppi)._asdict()}
    panels |= {
        f"region, {name}": preprocessed.get_crops(build_region_crop_spec(name))[0]
        for name in sorted(preprocessed.rectified_views)
    }
    figure = Figure(figsize=(2 * len(panels), 3.4), layout="constrained")
    figure.suptitle(f"Locating the region of interest ({config.provenance})")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        _draw_image(axes, image, title)
    return encode_figure(figure)


def plot_material_examples(detector: Detector, samples: Sequence[Sample], config: ExperimentConfig) -> bytes:
    """One-class paper, figures 1, 3, 7 and 8: a live fingerprint and each material, in every view."""
    sample_by_material = {get_material(sample) or "live": sample for sample in samples}
    examples = {
        material: detector.preprocess(sample.load()) for material, sample in sample_by_material.items()
    }
    views = sorted(next(iter(examples.values())).rectified_views)
    figure = Figure(figsize=(1.5 * len(examples), 1.6 * len(views) + 0.6), layout="constrained")
    figure.suptitle(f"Rows: {', '.join(views)} ({config.provenance})")
    grid = figure.subplots(len(views), len(examples), squeeze=False)
    for column, (material, preprocessed) in zip(grid.T, examples.items(), strict=True):
        for axes, view in zip(column, views, strict=True):
            _draw_image(axes, preprocessed.rectified_views[view].image, material if view == views[0] else "")
    return encode_figure(figure)


def plot_det_curves(scores_by_group: ScoresByGroup, config: ExperimentConfig) -> bytes:
    """Pressure paper, figures 6 and 7: a row for each group, and a column for each descriptor family."""
    methods = [method for scores_by_method in scores_by_group.values() for method in scores_by_method]
    families = list(dict.fromkeys(map(_get_descriptor_family, methods)))
    figure, grid = _create_grid("DET curves, in per cent", len(scores_by_group), len(families), config)
    for row, (group_name, scores_by_method) in zip(grid, scores_by_group.items(), strict=True):
        for axes, family in zip(row, families, strict=True):
            for method, scores in scores_by_method.items():
                if _get_descriptor_family(method) == family and (curve := det_curve(*scores)):
                    axes.plot(_compute_probits(curve.apcer), _compute_probits(curve.bpcer), label=method)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_ticks(_compute_probits(_DET_TICKS), [f"{100 * tick:g}" for tick in _DET_TICKS])
            title = _escape_mathtext(group_name)
            axes.set(title=title, xlabel="APCER", ylabel="BPCER", xlim=(-3, 1.3), ylim=(-3, 1.3))
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend(fontsize=7, loc="upper right")
    return encode_figure(figure)


def plot_score_distributions(scores_by_group: ScoresByGroup, config: ExperimentConfig) -> bytes:
    """Pressure paper, figures 9 and 10: score histograms of each group's method with the lowest TEER."""
    figure, grid = _create_grid("Scores; higher is more like a spoof", 1, len(scores_by_group), config)
    for axes, (group_name, scores_by_method) in zip(grid[0], scores_by_group.items(), strict=True):
        best_method = min(scores_by_method, key=lambda method: teer(*scores_by_method[method]) or 0)
        finite_scores = [scores[np.isfinite(scores)] for scores in scores_by_method[best_method]]
        bin_edges = np.histogram_bin_edges(np.concatenate(finite_scores), 30).tolist()
        for label, scores in zip(("live", "spoof"), finite_scores, strict=True):
            if scores.size:
                axes.hist(scores, bin_edges, alpha=0.6, label=f"{label}, median {np.median(scores):.2f}")
        axes.set(title=f"{_escape_mathtext(group_name)}\n{best_method}", xlabel="Score", ylabel="Clips")
        axes.legend(fontsize=8)
    return encode_figure(figure)


def plot_contact_curves(groups: Sequence[ClipGroup], config: ExperimentConfig) -> bytes:
    """Pressure paper, figure 4, extended: mean SSIM, area, intensity and contour curves by material."""
    figure, grid = _create_grid("Contact curves during a press", len(groups), len(_CURVE_LABELS), config)
    for row, group in zip(grid, groups, strict=True):
        curves_by_material = defaultdict(list)  # "" is live
        for sample, curves in zip(group.samples, group.load_features(CURVE_DESCRIPTOR), strict=True):
            if np.isfinite(curves).all():
                curves_by_material[get_material(sample) or ""].append(curves.reshape(len(_CURVE_LABELS), -1))
        materials = sorted(curves_by_material)
        for index, material in enumerate(materials):
            colour, line_width = (f"C{index % 10}", 1) if material else ("black", 3)
            line_style = _LINE_STYLES[index // 10 % len(_LINE_STYLES)]
            for axes, curve in zip(row, np.mean(curves_by_material[material], axis=0), strict=True):
                axes.plot(
                    np.linspace(0, 1, len(curve)), curve, line_style, color=colour, linewidth=line_width
                )
        for axes, curve_label in zip(row, _CURVE_LABELS, strict=True):
            axes.set(title=_escape_mathtext(group.name), xlabel="Fraction of the clip", ylabel=curve_label)
            axes.set_ylim(min(0.9, axes.get_ylim()[0]), 1.01)  # autoscaling would magnify a constant curve
        labels = [_escape_mathtext(material or "live") for material in materials]
        row[-1].legend(row[-1].lines, labels, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    return encode_figure(figure)


def _create_grid(
    title: str, row_count: int, column_count: int, config: ExperimentConfig
) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(max(5.5, 3.7 * column_count), 3.5 * row_count + 0.4), layout="constrained")
    figure.suptitle(f"{title} ({config.provenance})")
    return figure, figure.subplots(row_count, column_count, squeeze=False).tolist()


def _draw_image(axes: Axes, image: Image, title: str) -> None:
    image = image.squeeze()
    axes.imshow(image[..., ::-1] if image.ndim == 3 else image, cmap="gray", vmin=0, vmax=255)
    axes.set_title(_escape_mathtext(title), fontsize=9)
    axes.set_axis_off()


def _escape_mathtext(text: str) -> str:
    """Matplotlib parses text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _get_descriptor_family(method: str) -> str:
    return method.partition(",")[0].partition("_")[0]


def _compute_probits(rates: FloatArray) -> FloatArray:
    return np.array([NormalDist().inv_cdf(rate) for rate in np.clip(rates, 0.002, 0.998)])
