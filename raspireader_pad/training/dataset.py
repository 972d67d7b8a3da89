"""Training data: the on-disk crop cache, its partition into folds, and batch sampling.

Crops are extracted once and read from disk, so memory use does not depend on the size of the dataset.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from raspireader_pad.datasets.deduplication import compute_content_digest, process_samples
from raspireader_pad.datasets.finding import Sample
from raspireader_pad.datasets.splits import assign_subject_folds, index_subjects
from raspireader_pad.errors import DataError, UnscorableError
from raspireader_pad.imaging.preprocessing import preprocess_presentation
from raspireader_pad.imaging.specs import CropSpec, get_channel_count
from raspireader_pad.presentation import Image, Meta
from raspireader_pad.scoring.manifest import UNSPECIFIED_MATERIAL, TrainingDataSummary
from raspireader_pad.training.distributed import ProcessGroup
from raspireader_pad.training.recipes import Recipe
from raspireader_pad.training.sensor import SensorSpec

log = logging.getLogger(__name__)

RowIndices = NDArray[np.intp]  # a row is one presentation in the crop cache
SampleFailure = tuple[Sample, UnscorableError]

# For a small dataset, each presentation supplies more patches than scoring uses, to approach this total.
_TARGET_PATCH_COUNT = 100_000
_MAX_PATCHES_PER_PRESENTATION = 256
_MAX_FAILURE_FRACTION = 0.25
_TOLERATED_FAILURE_COUNT = 3  # whatever the fraction
_FOLD_COUNT = 4
_MAX_MATERIAL_GROUPS = 4
# The size of the paper's validation set. A larger one only slows training and takes data from it.
_MAX_VALIDATION_LIVE_COUNT = 500
_MAX_VALIDATION_SPOOF_COUNT = 150


class CropStore:
    """A file of crops of one type: `spec.count` for each presentation, those used in scoring first."""

    def __init__(self, path: Path, spec: CropSpec, channel_count: int) -> None:
        self.path, self.spec = path, spec
        self.crop_shape = (spec.side, spec.side, channel_count)

    def read_crops(self, rows: ArrayLike, crop_indices: ArrayLike) -> Image:
        """Read one crop for each pair that `rows` and `crop_indices` broadcast to."""
        record_indices = (np.asarray(rows) * self.spec.count + np.asarray(crop_indices)).ravel()
        crops = np.empty((len(record_indices), *self.crop_shape), np.uint8)
        # No mmap: mapped pages would count towards the process's resident memory.
        with self.path.open("rb", buffering=0) as file:
            for crop, record_index in zip(crops, record_indices.tolist(), strict=True):
                offset = record_index * crop.size
                if (byte_count := os.preadv(file.fileno(), [crop.data], offset)) < crop.size:
                    raise DataError(
                        f"{self.path} is truncated: read {byte_count} bytes at offset {offset}, "
                        f"expected {crop.size}; remove {self.path.parent} and train again"
                    )
        return crops


class CacheIndex(msgspec.Struct):
    sample_indices: list[int]  # for each row, the index of its sample
    digests: list[str]
    notes: list[str]


class CropCache:
    """One `CropStore` for each type of crop in `crop_specs`, and an index of their rows."""

    def __init__(
        self, samples: Sequence[Sample], sensor: SensorSpec, crop_specs: Iterable[CropSpec], directory: Path
    ) -> None:
        self._samples, self._sensor, self._index_path = samples, sensor, directory / "index.json"
        patch_count = min(_MAX_PATCHES_PER_PRESENTATION, _TARGET_PATCH_COUNT // len(samples))
        crop_counts: dict[CropSpec, int] = {}
        for spec in crop_specs:
            key = _get_store_key(spec)
            min_count = patch_count if spec.placement == "contact" else 0
            crop_counts[key] = max(crop_counts.get(key, 0), spec.count, min_count)
        self._stores = {
            key: CropStore(
                directory / f"{index}.crops",
                replace(key, count=count),
                get_channel_count(sensor.inputs, key.view),
            )
            for index, (key, count) in enumerate(crop_counts.items())
        }

    def get_store(self, spec: CropSpec) -> CropStore:
        return self._stores[_get_store_key(spec)]

    def read_index(self) -> CacheIndex:
        return msgspec.json.decode(self._index_path.read_bytes(), type=CacheIndex)

    def populate_stores(self) -> None:
        """Write the crops and then the index, unless an interrupted run has already done so."""
        if self._index_path.exists():
            return
        self._index_path.parent.mkdir(exist_ok=True)
        sample_indices, digests = [], []
        failures: list[SampleFailure] = []

        def record_failure(sample: Sample, error: UnscorableError) -> None:
            log.warning("Skipped %r: %s", str(sample.path), error)
            failures.append((sample, error))

        with ExitStack() as stack:
            files = [stack.enter_context(store.path.open("wb")) for store in self._stores.values()]
            for processed in process_samples(
                self._samples, self._extract_crops, description="Preprocessing", on_error=record_failure
            ):
                sample_indices.append(processed.index)
                digests.append(processed.digest)
                for file, crops in zip(files, processed.value, strict=True):
                    file.write(crops.data)
        check_failure_rate(self._samples, failures, "presentations")
        excluded_counts = {
            "exact duplicates": len(self._samples) - len(digests) - len(failures),
            "unscorable presentations": len(failures),
        }
        notes = [f"Training excluded {cause}: {count}." for cause, count in excluded_counts.items() if count]
        for store in self._stores.values():
            with store.path.open("rb") as store_file:
                os.fsync(store_file)
        self._index_path.write_bytes(msgspec.json.encode(CacheIndex(sample_indices, digests, notes)))

    def _extract_crops(self, sample: Sample) -> tuple[str, list[Image]]:
        presentation = sample.drop_press().load()
        preprocessed = preprocess_presentation(presentation, *self._sensor)
        crops = [preprocessed.get_crops(store.spec) for store in self._stores.values()]
        return compute_content_digest(presentation), crops


def _get_store_key(spec: CropSpec) -> CropSpec:
    return replace(spec, count=1)


def check_failure_rate(samples: Sequence[Sample], failures: list[SampleFailure], item_name: str) -> None:
    """Raise `DataError` if too many samples of one label failed: that means a second sensor or a fault."""
    for label in ("live", "spoof"):
        label_failures = [(sample, error) for sample, error in failures if sample.meta.label == label]
        label_count = sum(sample.meta.label == label for sample in samples)
        max_failure_count = int(max(_TOLERATED_FAILURE_COUNT, _MAX_FAILURE_FRACTION * label_count))
        if len(label_failures) > max_failure_count:
            sample, error = label_failures[0]
            raise DataError(
                f"{len(label_failures)} of {label_count} {label} {item_name} are unusable "
                f"(at most {max_failure_count} allowed); {sample.path}: {error}"
            )


class MaterialSplit(NamedTuple):
    held_out_fold: int
    training_spoof_rows: RowIndices
    unseen_rows: RowIndices  # every spoof of the materials that are left out


class Partition:
    """Subject-disjoint folds over the rows. Fold 0 is the validation set."""

    def __init__(self, metas: Sequence[Meta], seed: int, *, cross_fitted: bool) -> None:
        self.is_spoof = np.array([meta.label == "spoof" for meta in metas], bool)
        self.materials = [
            (meta.material or UNSPECIFIED_MATERIAL) if meta.label == "spoof" else None for meta in metas
        ]
        self.subject_indices = index_subjects(meta.subject for meta in metas)
        live_count = int((~self.is_spoof).sum())
        live_subject_count = len(set(self.subject_indices[~self.is_spoof]))
        self.summary = TrainingDataSummary(
            live_count=live_count,
            live_subject_count=live_subject_count,
            spoof_counts=dict(sorted(Counter(filter(None, self.materials)).items())),
            spoof_subject_count=len(set(self.subject_indices[self.is_spoof])),
        )
        if live_subject_count < 2:
            raise DataError(
                f"training needs live presentations of at least 2 subjects, found {live_subject_count}; "
                "if people were merged, pass --subject-pattern or add a subject column to the manifest"
            )
        target_fold_count = (
            _FOLD_COUNT if cross_fitted else max(_FOLD_COUNT, live_count // _MAX_VALIDATION_LIVE_COUNT)
        )
        self.fold_count = min(target_fold_count, live_subject_count)
        self.folds = assign_subject_folds(metas, self.fold_count, seed)
        if (live_fold_count := len(set(self.folds[~self.is_spoof]))) < self.fold_count:
            raise DataError(
                "too few subjects have live presentations to hold some out for validation: "
                f"{live_fold_count} folds contain any, expected {self.fold_count}"
            )
        self._seed = seed

    @property
    def spoof_fold_count(self) -> int:
        return len(set(self.folds[self.is_spoof]))

    def get_training_rows(self, held_out_fold: int) -> tuple[RowIndices, RowIndices]:
        """Return the live rows and the spoof rows of all other folds."""
        is_training = self.folds != held_out_fold
        return np.flatnonzero(is_training & ~self.is_spoof), np.flatnonzero(is_training & self.is_spoof)

    def list_material_splits(self) -> list[MaterialSplit]:
        """Return splits that leave each material out once, in groups if there are many; none if only one."""
        names = sorted(self.summary.spoof_counts)
        group_count = min(len(names), _MAX_MATERIAL_GROUPS) if len(names) > 1 else 0
        splits = []
        for index in range(group_count):
            is_unseen = np.array([material in names[index::group_count] for material in self.materials])
            is_known = self.is_spoof & ~is_unseen
            # Holding out the fold with the fewest known spoofs leaves some to train on, if any fold does.
            fold = int(np.bincount(self.folds[is_known], minlength=self.fold_count).argmin())
            splits.append(
                MaterialSplit(
                    fold, np.flatnonzero(is_known & (self.folds != fold)), np.flatnonzero(is_unseen)
                )
            )
        return splits

    def sample_validation_rows(self) -> tuple[RowIndices, RowIndices] | None:
        """Return live rows and spoof rows of fold 0, or None if it has no spoofs."""
        rng = np.random.default_rng(self._seed)
        live_rows, spoof_rows = (
            rng.permutation(np.flatnonzero((self.folds == 0) & label_mask))
            for label_mask in (~self.is_spoof, self.is_spoof)
        )
        if not len(spoof_rows):
            return None
        return live_rows[:_MAX_VALIDATION_LIVE_COUNT], spoof_rows[:_MAX_VALIDATION_SPOOF_COUNT]


@dataclass(frozen=True)
class TrainingSet:
    """The rows that one network is trained on, and the settings for sampling batches from them."""

    store: CropStore
    crop_spec: CropSpec
    live_rows: RowIndices
    spoof_rows: RowIndices  # empty for a one-class member
    # Includes the held-out fold. Only for sensor-scale constants, which merged networks must have in common.
    all_live_rows: RowIndices
    recipe: Recipe
    process_group: ProcessGroup
    step_fraction: float = 1.0  # of the recipe's steps
    # Features by (row, has drift), shared by the folds of one closed-form member.
    feature_cache: dict[tuple[int, bool], Tensor] = field(default_factory=dict)

    @property
    def channel_count(self) -> int:
        return self.store.crop_shape[-1]

    def sample_batch(self, rows: RowIndices, batch_size: int, rng: np.random.Generator) -> Tensor:
        """Return this rank's shard of a batch of `batch_size` random crops from `rows`."""
        group = self.process_group
        batch_size = max(batch_size, 2 * group.world_size)  # batch normalisation needs two for each rank
        batch_rows = rng.choice(rows, batch_size)
        crop_indices = rng.integers(self.store.spec.count, size=batch_size)
        crops = self.store.read_crops(group.shard_batch(batch_rows), group.shard_batch(crop_indices))
        return group.create_tensor(crops)

    def create_rank_rng(self, rng: np.random.Generator) -> np.random.Generator:
        """Return a generator that is seeded from `rng`, and differs on each rank."""
        return np.random.default_rng([int(rng.integers(2**63)), self.process_group.rank])

    def sample_noise(self, batch: Tensor, dimension: int, rng: np.random.Generator) -> Tensor:
        """Return `dimension` standard normal values for each item of `batch`, different on each rank."""
        noise = self.create_rank_rng(rng).standard_normal((len(batch), dimension), np.float32)
        return self.process_group.create_tensor(noise)

    def read_scoring_crops(self, row: int) -> Tensor:
        """Return the crops that `Detector` would extract from one presentation."""
        return self.process_group.create_tensor(self.store.read_crops(row, np.arange(self.crop_spec.count)))
