"""Evaluation protocols: subject-disjoint splits of a dataset into a training set and a test set."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.datasets.metadata import normalize_name
from raspireader_pad.datasets.splits import split_by_subject
from raspireader_pad.errors import DataError
from raspireader_pad.scoring.manifest import UNSPECIFIED_MATERIAL

_TEST_FRACTION = 1 / 3
_PAPER_SITE_FRACTION = 0.25  # of the live presentations, at the paper's held-out site
# Substrings that identify the test materials of the one-class paper. "Pigmented ecoflex" is in Set 1.
_SET_1_KEYWORDS = ("gelatin", "pigmented", "playdoh", "woodglue", "transparency", "gold")
_SET_2_KEYWORDS = ("dragonskin", "ecoflex", "monster", "crayola", "bodylatex", "paper")


class Split(NamedTuple):
    name: str
    train: list[Sample]
    test: list[Sample]


def get_material(sample: Sample) -> str | None:
    """Return the material of a spoof, or None for any other sample."""
    return (sample.meta.material or UNSPECIFIED_MATERIAL) if sample.meta.label == "spoof" else None


def list_materials(samples: Sequence[Sample]) -> list[str]:
    return sorted(set(filter(None, map(get_material, samples))))


def split_subjects(samples: Sequence[Sample], seed: int) -> Split:
    return validate_split(Split("unseen subjects", *_partition_by_subject(samples, seed)))


def split_leave_one_material_out(samples: Sequence[Sample], seed: int) -> list[Split]:
    subject_split = split_subjects(samples, seed)
    return [
        _hold_out_materials(subject_split, material, {material})
        for material in _require_multiple_materials(samples)
    ]


def select_material_sets(samples: Sequence[Sample], seed: int) -> tuple[list[str], list[str]]:
    """Return the test materials of Set 1 and Set 2: the paper's if the names match, else random halves."""
    materials = _require_multiple_materials(samples)

    def match_materials(keywords: Sequence[str]) -> list[str]:
        return [name for keyword in keywords for name in materials if keyword in re.sub(r"[\W_]", "", name)]

    set_1 = match_materials(_SET_1_KEYWORDS)
    set_2 = [name for name in match_materials(_SET_2_KEYWORDS) if name not in set_1]
    if set_1 and set_2 and sorted(set_1 + set_2) == materials:
        return set_1, set_2
    shuffled = np.random.default_rng(seed).permutation(materials).tolist()
    return sorted(shuffled[::2]), sorted(shuffled[1::2])


def select_held_out_site(samples: Sequence[Sample], requested_site: str | None) -> str | None:
    """Return `requested_site`, or by default the site whose live fraction is closest to the paper's."""
    live_counts = Counter(
        sample.meta.site for sample in samples if sample.meta.label == "live" and sample.meta.site
    )
    if requested_site is None:
        if len(live_counts) < 2:
            return None
        total = live_counts.total()
        return min(
            live_counts, key=lambda site: (abs(live_counts[site] / total - _PAPER_SITE_FRACTION), site)
        )
    for site in live_counts:
        if normalize_name(site) == normalize_name(requested_site):
            return site
    raise DataError(
        f"site {requested_site!r} has no live presentations; "
        f"the sites are: {', '.join(live_counts) or 'none'}"
    )


def build_paper_splits(samples: Sequence[Sample], site: str | None, seed: int) -> list[Split]:
    """Return one split per material set, with that set and `site` both excluded from training."""
    splits = []
    for set_number, materials in enumerate(select_material_sets(samples, seed), 1):
        split = _split_by_site(samples, site, materials, seed) if site else split_subjects(samples, seed)
        splits.append(_hold_out_materials(split, f"Set {set_number}", materials))
    return splits


def validate_split(split: Split) -> Split:
    """Return `split`, or raise `DataError` if its training or test set lacks a label."""
    for subset_name, samples in (("train", split.train), ("test", split.test)):
        for label in ("live", "spoof"):
            if not any(sample.meta.label == label for sample in samples):
                raise DataError(
                    f"{split.name}: too few subjects; the {subset_name} set has no {label} presentations"
                )
    return split


def _require_multiple_materials(samples: Sequence[Sample]) -> list[str]:
    materials = list_materials(samples)
    if len(materials) < 2:
        raise DataError(
            "this protocol requires spoofs of two materials or more, in directories such as spoof/gelatin, "
            f"and found {len(materials)}; the experiment 'subjects' requires only one"
        )
    return materials


def _partition_by_subject(samples: Sequence[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    train_indices, test_indices = split_by_subject([sample.meta for sample in samples], _TEST_FRACTION, seed)
    return [samples[index] for index in train_indices], [samples[index] for index in test_indices]


def _hold_out_materials(split: Split, name: str, test_materials: Collection[str]) -> Split:
    train = [sample for sample in split.train if get_material(sample) not in test_materials]
    test = [sample for sample in split.test if get_material(sample) in {None, *test_materials}]
    return validate_split(Split(name, train, test))


def _split_by_site(samples: Sequence[Sample], site: str, test_materials: Collection[str], seed: int) -> Split:
    """Assign subjects by the site of their live presentations, or by material if they have only spoofs."""
    samples_by_subject = defaultdict(list)
    for sample in samples:
        samples_by_subject[normalize_name(sample.meta.subject or "")].append(sample)
    train: list[Sample] = []
    test: list[Sample] = []
    unassigned: list[Sample] = []
    for subject_samples in samples_by_subject.values():
        live_sites = {sample.meta.site for sample in subject_samples if sample.meta.label == "live"}
        uses_test_material = [get_material(sample) in test_materials for sample in subject_samples]
        if site in live_sites or (not live_sites and all(uses_test_material)):
            test += [
                sample
                for sample in subject_samples
                if sample.meta.label == "spoof" or sample.meta.site == site
            ]
        elif not live_sites and any(uses_test_material):
            unassigned += subject_samples
        else:
            train += subject_samples
    extra_train, extra_test = _partition_by_subject(unassigned, seed)
    return Split(site, train + extra_train, test + extra_test)
