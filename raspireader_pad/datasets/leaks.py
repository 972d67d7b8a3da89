"""Detect file properties that predict the label, which a model can learn in place of liveness."""

from collections import Counter
from collections.abc import Sequence

from raspireader_pad.datasets.clips import read_video_header
from raspireader_pad.datasets.finding import Sample
from raspireader_pad.datasets.images import ImageHeader, read_image_header
from raspireader_pad.datasets.layout import is_video, list_directory, locate_presentation
from raspireader_pad.errors import UnscorableError
from raspireader_pad.progress import track_progress

_MIN_COUNT_PER_LABEL = 3
_MIN_BALANCED_ACCURACY = 0.9
_MIN_COUNT_FOR_SIZE_RANGES = 6  # per label; with fewer, ranges are often disjoint by chance
_UNIQUE_VALUE = "a unique value"


def find_label_leaks(samples: Sequence[Sample]) -> list[str]:
    """Return a warning for each of size, format and depth that predicts the label. Only headers are read."""
    if len({sample.meta.label for sample in samples}) < 2:
        return []
    live: list[ImageHeader] = []
    spoof: list[ImageHeader] = []
    for sample in track_progress(samples, "Reading headers", len(samples)):
        if header := _read_sample_header(sample):
            (live if sample.meta.label == "live" else spoof).append(header)
    if min(len(live), len(spoof)) < _MIN_COUNT_PER_LABEL:
        return []
    evidence_by_property = {
        "size": _compare_values(*([_format_size(item) for item in items] for items in (live, spoof)))
        or _compare_size_ranges(live, spoof),
        "format": _compare_values(*([item.format for item in items] for items in (live, spoof))),
        "depth": _compare_values(*([item.depth for item in items] for items in (live, spoof))),
    }
    return [
        f"The image {name} alone predicts the label: {evidence}. A model can learn that instead of liveness, "
        "so error rates on this data may be too low. Capture and store both classes in the same way."
        for name, evidence in evidence_by_property.items()
        if evidence
    ]


def _read_sample_header(sample: Sample) -> ImageHeader | None:
    """Return the header of the first view, or else of the clip. An unreadable file is reported on loading."""
    try:
        files = locate_presentation(sample.path)
        paths = [view_paths[0] for _, view_paths in sorted(files.views.items())] or files.clips
        if paths and paths[0].is_dir():
            paths = list_directory(paths[0]).media_files
        if not paths:
            return None
        return read_video_header(paths[0]) if is_video(paths[0]) else read_image_header(paths[0])
    except UnscorableError:
        return None


def _compare_values(live_values: list[str], spoof_values: list[str]) -> str | None:
    """Describe the values if assigning each to the label that has it more often is accurate."""
    totals = Counter(live_values + spoof_values)
    # Values that occur once are pooled, or any property that is unique to each image would be a predictor.
    live_counts, spoof_counts = (
        Counter(value if totals[value] > 1 else _UNIQUE_VALUE for value in values)
        for values in (live_values, spoof_values)
    )
    accuracy = sum(
        max(live_counts[value] / len(live_values), spoof_counts[value] / len(spoof_values)) / 2
        for value in live_counts | spoof_counts
    )
    if accuracy < _MIN_BALANCED_ACCURACY:
        return None
    [(live_value, live_count)], [(spoof_value, spoof_count)] = (
        counts.most_common(1) for counts in (live_counts, spoof_counts)
    )
    return (
        f"{live_count:,} of {len(live_values):,} live presentations have {live_value}, and "
        f"{spoof_count:,} of {len(spoof_values):,} spoofs have {spoof_value} "
        f"(balanced accuracy {accuracy:.0%})"
    )


def _compare_size_ranges(live: list[ImageHeader], spoof: list[ImageHeader]) -> str | None:
    if min(len(live), len(spoof)) < _MIN_COUNT_FOR_SIZE_RANGES:
        return None
    live_areas, spoof_areas = ([item.width * item.height for item in items] for items in (live, spoof))
    if max(live_areas) < min(spoof_areas):
        return "every spoof has more pixels than every live presentation"
    if max(spoof_areas) < min(live_areas):
        return "every live presentation has more pixels than every spoof"
    return None


def _format_size(header: ImageHeader) -> str:
    return f"{header.width}×{header.height}"
