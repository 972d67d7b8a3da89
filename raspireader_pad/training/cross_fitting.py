"""The networks of one member, each trained without a fold or a material, and their held-out scores."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from raspireader_pad.errors import DataError
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.fusion import FloatArray
from raspireader_pad.scoring.manifest import HeldOutScore, Member
from raspireader_pad.training.dataset import CropCache, Partition, RowIndices, TrainingSet
from raspireader_pad.training.distributed import ProcessGroup
from raspireader_pad.training.export import export_member
from raspireader_pad.training.learner import Plan
from raspireader_pad.training.recipes import Recipe
from raspireader_pad.training.trainer import Trainer

_EXPORT_EXAMPLE_COUNT = 4
_SCORE_DECIMALS = 5


class MemberFit:
    """A cross-fitted member has a trainer for each fold; any other has one, with early stopping.

    A cross-fitted two-class member also has a trainer for each `MaterialSplit`. Those networks only
    measure, so together they get the steps of one fold.
    """

    def __init__(
        self,
        plan: Plan,
        cache: CropCache,
        partition: Partition,
        recipe: Recipe,
        group: ProcessGroup,
        seed: int,
        work_directory: Path,
    ) -> None:
        self.plan, self._partition = plan, partition
        live_rows, no_rows = np.flatnonzero(~partition.is_spoof), np.array([], np.intp)
        full_set = TrainingSet(
            cache.get_store(plan.crop), plan.crop, live_rows, no_rows, live_rows, recipe, group
        )
        validation_rows = None if plan.merge else partition.sample_validation_rows()
        self.fold_trainers: list[Trainer] = []
        for fold in range(partition.fold_count if plan.merge else 1):
            live_rows, spoof_rows = partition.get_training_rows(fold)
            training_set = dataclasses.replace(
                full_set, live_rows=live_rows, spoof_rows=no_rows if plan.one_class else spoof_rows
            )
            self.fold_trainers.append(
                Trainer(plan, fold, training_set, validation_rows, seed, work_directory)
            )

        self._splits = partition.list_material_splits() if plan.merge and not plan.one_class else []
        self._material_trainers: list[Trainer] = []
        for variant, split in enumerate(self._splits, 1):
            training_set = dataclasses.replace(
                self.fold_trainers[split.held_out_fold].training_set,
                spoof_rows=split.training_spoof_rows,
                step_fraction=1 / len(self._splits),
            )
            self._material_trainers.append(
                Trainer(plan, split.held_out_fold, training_set, None, seed, work_directory, variant)
            )

    @property
    def all_trainers(self) -> list[Trainer]:
        return self.fold_trainers + self._material_trainers

    def compute_fold_scores(self) -> FloatArray:
        """Return the raw score of every row, which is out-of-fold if the member is cross-fitted."""
        folds = self._partition.folds
        scores = np.zeros(len(folds))
        for trainer in self.fold_trainers:
            rows = np.flatnonzero(folds == trainer.fold) if self.plan.merge else np.arange(len(folds))
            scores[rows] = self._score_rows(trainer, rows)
        return scores

    def compute_unseen_scores(self, fold_scores: FloatArray) -> dict[int, float]:
        """Return each spoof row's score from a network that never saw its material."""
        scores: dict[int, float] = {}
        for split, trainer in zip(self._splits, self._material_trainers, strict=True):
            # Its scale differs from the fold's network, so match them on the live rows that both held out.
            live_rows = np.flatnonzero((self._partition.folds == trainer.fold) & ~self._partition.is_spoof)
            actual, expected = self._score_rows(trainer, live_rows), fold_scores[live_rows]
            scale = expected.std() / actual.std() if actual.std() else 1
            unseen = expected.mean() + scale * (self._score_rows(trainer, split.unseen_rows) - actual.mean())
            scores.update(zip(split.unseen_rows.tolist(), unseen.tolist(), strict=True))
        return scores

    def export_graph(self, member: Member) -> tuple[Member, bytes]:
        """Merge the folds' networks, and return the result of `export_member`."""
        training_set = self.fold_trainers[0].training_set
        scorers = [trainer.copy_best_scorer() for trainer in self.fold_trainers]
        example_rows = training_set.live_rows[:_EXPORT_EXAMPLE_COUNT]
        examples = [training_set.read_scoring_crops(row) for row in example_rows]
        return export_member(member, self.plan.merge(scorers) if self.plan.merge else scorers[0], examples)

    def _score_rows(self, trainer: Trainer, rows: RowIndices) -> FloatArray:
        scores = trainer.compute_raw_scores(trainer.copy_best_scorer(), rows)
        if non_finite_count := np.count_nonzero(~np.isfinite(scores)):
            raise DataError(
                f"member {self.plan.name} diverged: {non_finite_count} of {len(scores)} scores are not "
                "finite; try another --seed"
            )
        return scores


def collect_held_out_scores(fits: Sequence[MemberFit], partition: Partition) -> list[HeldOutScore]:
    """Score every row with every member."""
    fold_scores, unseen_scores = {}, {}
    for fit in track_progress(fits, "Scoring the held-out folds", len(fits)):
        fold_scores[fit.plan.name] = fit.compute_fold_scores()
        unseen_scores[fit.plan.name] = fit.compute_unseen_scores(fold_scores[fit.plan.name])
    return [
        HeldOutScore(
            subject=int(partition.subject_indices[row]),
            fold=fold,
            material=material,
            raw_scores={
                name: round(float(scores[row]), _SCORE_DECIMALS) for name, scores in fold_scores.items()
            },
            unseen_raw_scores={
                name: round(scores[row], _SCORE_DECIMALS)
                for name, scores in unseen_scores.items()
                if row in scores
            },
            in_sample_members=[
                fit.plan.name
                for fit in fits
                if not fit.plan.merge and fold != 0 and not (material and fit.plan.one_class)
            ],
        )
        for row, (fold, material) in enumerate(
            zip(partition.folds.tolist(), partition.materials, strict=True)
        )
    ]
