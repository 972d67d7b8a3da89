"""Plan and write a labelled dataset of simulated presentations."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from raspireader_pad.datasets.layout import MANIFEST_FILENAME
from raspireader_pad.datasets.storage import save_presentation
from raspireader_pad.errors import ConfigError
from raspireader_pad.filesystem import stage_directory
from raspireader_pad.parallel import map_ordered
from raspireader_pad.presentation import Presentation
from raspireader_pad.profile import REFERENCE_PPI, Profile, reference_profile
from raspireader_pad.progress import track_progress
from raspireader_pad.simulation.materials import MATERIALS, SITES
from raspireader_pad.simulation.presentations import simulate

_FINGERS_PER_SUBJECT = 2
_IMPRESSIONS_PER_FINGER = 2  # for each label
_MIN_PPI, _MAX_PPI = 250, 4000
_META_COLUMNS = ("label", "material", "subject", "finger", "site", "ppi")


@dataclass(frozen=True)
class PresentationSpec:
    """The parameters of one presentation of a dataset."""

    subject: int
    finger: int
    impression: int
    material: str | None

    def render(self, seed: int, profile: Profile | None = None, *, press: bool = False) -> Presentation:
        return simulate(
            seed,
            subject=self.subject,
            finger=self.finger,
            impression=self.impression,
            material=self.material,
            profile=profile,
            press=press,
        )


def dataset_plan(subjects: int) -> Iterator[PresentationSpec]:
    """Yield four live presentations and four spoofs for each subject."""
    materials = list(MATERIALS)
    for subject in range(subjects):
        # Sites are assigned round-robin. The extra offset per round gives every material to every site.
        material_offset = (subject + subject // len(SITES)) * _FINGERS_PER_SUBJECT * _IMPRESSIONS_PER_FINGER
        impressions = product(range(_FINGERS_PER_SUBJECT), range(_IMPRESSIONS_PER_FINGER))
        for index, (finger, impression) in enumerate(impressions):
            material = materials[(material_offset + index) % len(materials)]
            yield PresentationSpec(subject, finger, impression, None)
            yield PresentationSpec(subject, finger, _IMPRESSIONS_PER_FINGER + impression, material)


def write_dataset(
    output_directory: Path,
    *,
    subjects: int = 12,
    seed: int = 0,
    ppi: float = REFERENCE_PPI,
    press: bool = False,
) -> int:
    """Write `dataset_plan` atomically to a new or empty directory, and return the presentation count."""
    if subjects < 1:
        raise ConfigError(f"subjects must be at least 1, not {subjects}")
    if not _MIN_PPI <= ppi <= _MAX_PPI:
        raise ConfigError(f"ppi must be from {_MIN_PPI} to {_MAX_PPI}, not {ppi:g}")
    profile = reference_profile(ppi)
    presentation_count = subjects * 2 * _FINGERS_PER_SUBJECT * _IMPRESSIONS_PER_FINGER
    with (
        stage_directory(Path(output_directory)) as staging_directory,
        (staging_directory / MANIFEST_FILENAME).open("w", newline="") as manifest_file,
    ):

        def write_presentation(spec: PresentationSpec) -> list[object]:
            """Render and save `spec`, and return its manifest row."""
            presentation = spec.render(seed, profile, press=press)
            label_directory = "live" if spec.material is None else f"spoof/{spec.material}"
            path = f"{label_directory}/{presentation.meta.subject}_f{spec.finger}i{spec.impression}"
            save_presentation(presentation, staging_directory / path)
            return [path, *(getattr(presentation.meta, column) for column in _META_COLUMNS)]

        writer = csv.writer(manifest_file)
        writer.writerow(["path", *_META_COLUMNS])
        rows = map_ordered(write_presentation, dataset_plan(subjects))
        writer.writerows(track_progress(rows, "Simulating", presentation_count))
    return presentation_count
