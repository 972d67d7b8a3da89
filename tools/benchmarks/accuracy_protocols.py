"""The person-disjoint training and test sets of the accuracy table, built from two public datasets."""

import random
import re
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

GRAIN_LEVELS = 4  # standard deviation, in grey levels
# Every CrossMatch spoof is 800×750 and no live print is, so the uncropped size would predict the label.
_MAX_SIZE = (799, 749)


class Protocol(NamedTuple):
    """A row of the table. A count of None trains on every subject of that label."""

    title: str
    sensor: str
    live_subject_count: int | None = None
    spoof_subject_count: int | None = None


PROTOCOLS = {
    "greenbit": Protocol("GreenBit", "GreenBit"),
    "crossmatch": Protocol("CrossMatch", "CrossMatch"),
    "optical": Protocol("Optical, 200 spoofs", "optical"),
    "optical-few-spoofs": Protocol("Optical, 40 spoofs", "optical", None, 4),
    "optical-small": Protocol("Optical, 10 live and 4 spoofed fingers", "optical", 10, 4),
    "optical-live": Protocol("Optical, live only", "optical", None, 0),
}


class SourceImage(NamedTuple):
    path: Path
    subject: str
    group: int | None  # None for a live print
    half: int  # it is training data in this direction, and test data in the other


def list_optical_images(directory: Path) -> list[SourceImage]:
    return [
        SourceImage(path, path.name.split("_")[0], group, half)
        for half, name in enumerate(("training", "testing"))
        for label, group in (("Live", None), ("Fake", 0))
        for path in sorted((directory / name / label).glob("*.png"))
        if "(" not in path.name  # duplicates
    ]


def list_livdet_images(directory: Path) -> list[SourceImage]:
    """People alternate between the halves, separately for those with one label and with both."""
    live, spoof = (sorted(directory.glob(f"{label}/[0-9]*")) for label in ("Live", "Fake"))
    subjects = {path: path.name.split("_")[0] for path in live + spoof}
    live_people, spoof_people = ({subjects[path] for path in paths} for paths in (live, spoof))
    strata = live_people & spoof_people, live_people - spoof_people, spoof_people - live_people
    people = [person for stratum in strata for person in sorted(stratum)]
    # The suffix that a file got when the material directories were merged approximates its material.
    groups = {path: int(match[1]) if (match := re.search(r"\((\d)\)$", path.stem)) else 0 for path in spoof}
    return [
        SourceImage(path, subject, groups.get(path), people.index(subject) % 2)
        for path, subject in subjects.items()
    ]


def write_direction(images: list[SourceImage], direction: int, output_directory: Path) -> None:
    """Write `train`, `test` and `grain`, which holds the test spoofs with Gaussian noise added."""
    has_one_group = len({image.group for image in images} - {None}) == 1

    def write_image(index: int, image: SourceImage) -> None:
        is_training = image.half == direction
        is_known = image.group is None or has_one_group or image.group % 2 == direction
        if is_training and not is_known:
            return
        try:
            pixels = Image.open(image.path).convert("L")
        except OSError:  # four GreenBit files are corrupt
            return
        pixels = pixels.crop((0, 0, *map(min, pixels.size, _MAX_SIZE)))
        label = "live" if image.group is None else f"spoof/{'known' if is_known else 'unseen'}-{image.group}"
        name = f"{label}/{image.subject}_{index}.png"
        _save_image(pixels, output_directory / ("train" if is_training else "test") / name)
        if image.group is not None and not is_training:
            noise = np.random.default_rng(index).normal(0, GRAIN_LEVELS, pixels.size[::-1])
            noisy = np.clip(np.rint(np.asarray(pixels) + noise), 0, 255).astype(np.uint8)
            _save_image(Image.fromarray(noisy), output_directory / "grain" / name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_image, range(len(images)), images))


def link_training_set(source_directory: Path, protocol: Protocol, seed: int, output_directory: Path) -> None:
    """Each seed draws its own subjects, where the protocol limits their number."""
    for label, count in ("live", protocol.live_subject_count), ("spoof", protocol.spoof_subject_count):
        paths = sorted((source_directory / label).rglob("*.png"))
        subjects = _draw_subjects((path.name.split("_")[0] for path in paths), count, f"{label} {seed}")
        for path in paths:
            if path.name.split("_")[0] in subjects:
                link = output_directory / path.relative_to(source_directory)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.hardlink_to(path)


def _draw_subjects(subjects: Iterable[str], count: int | None, seed: str) -> set[str]:
    candidates = sorted(set(subjects))
    generator = random.Random(zlib.crc32(seed.encode()))
    return set(candidates if count is None else generator.sample(candidates, count))


def _save_image(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, compress_level=1)
