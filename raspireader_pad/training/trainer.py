"""The training loop: early stopping, checkpoints, and concurrent training of several networks."""

import copy
import io
import os
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from raspireader_pad.evaluation.metrics import teer
from raspireader_pad.filesystem import write_atomically
from raspireader_pad.progress import track_progress
from raspireader_pad.training.dataset import RowIndices, TrainingSet
from raspireader_pad.training.learner import Plan

_VALIDATION_COUNT = 10  # evenly spaced over the run
_MAX_VALIDATIONS_WITHOUT_IMPROVEMENT = 4
MAX_VALIDATION_TEER = 0.15  # above it, a member with early stopping gets no weight
# A member that is still far from qualifying after this many validations is pruned.
_PRUNING_VALIDATION_COUNT, _PRUNING_TEER = 3, 0.25
_CHECKPOINT_INTERVAL_S = 30


@dataclass
class _TrainerState:
    step: int = 0
    validation_history: list[tuple[int, float]] = field(default_factory=list)  # (step, TEER)
    best_step: int = 0
    best_weights: dict[str, Tensor] | None = None


class Trainer:
    """Trains one network of one member with `fold` held out, resuming from its checkpoint if there is one.

    `variant` distinguishes the networks of one member that hold out the same fold.
    """

    def __init__(
        self,
        plan: Plan,
        fold: int,
        training_set: TrainingSet,
        validation_rows: tuple[RowIndices, RowIndices] | None,
        seed: int,
        checkpoint_directory: Path,
        variant: int = 0,
    ) -> None:
        self.plan, self.fold, self.training_set = plan, fold, training_set
        self._validation_rows = validation_rows  # (live, spoof)
        self._checkpoint_path = checkpoint_directory / f"{plan.name}-{fold}-{variant}.checkpoint"
        self._seed_sequence = [seed, zlib.crc32(plan.name.encode()), fold, variant]
        torch.manual_seed(int(np.random.default_rng(self._seed_sequence).integers(2**63)))
        self.learner = plan.learner(training_set)
        self._components = [self.learner.scorer, *self.learner.checkpoint_components]
        self.state = _TrainerState()
        if checkpoint := training_set.process_group.compute_on_main(self._read_checkpoint):
            self.state = _TrainerState(**checkpoint["state"])
            for component, state_dict in zip(self._components, checkpoint["components"], strict=True):
                component.load_state_dict(state_dict)

    def run_steps(self) -> Iterator[None]:
        """Train, yielding once for each remaining step, including those that early stopping skips."""
        state, step_count = self.state, self.learner.step_count
        validation_steps = set(np.linspace(0, step_count, _VALIDATION_COUNT + 1).round().astype(int).tolist())
        checkpoint_time = time.monotonic()
        while state.step < step_count:
            if not self._should_stop_early():
                # Seeding each step separately makes a resumed run identical to an uninterrupted one.
                self.learner.run_step(state.step, np.random.default_rng([*self._seed_sequence, state.step]))
                if self._validation_rows and state.step + 1 in validation_steps:
                    self._run_validation(state.step + 1, *self._validation_rows)
            state.step += 1
            if state.step == step_count or time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_S:
                self.save_checkpoint()
                checkpoint_time = time.monotonic()
            yield

    def copy_best_scorer(self) -> nn.Module:
        """Return a copy of the scorer with the weights of lowest validation TEER, or else the final ones."""
        scorer = copy.deepcopy(self.learner.scorer).eval()
        if self.state.best_weights:
            scorer.load_state_dict(self.state.best_weights)
        return scorer

    @torch.no_grad()
    def compute_raw_scores(self, scorer: nn.Module, rows: RowIndices) -> NDArray[np.float64]:
        """Return the mean logit of each presentation in `rows`."""
        scores = [self.learner.compute_logits(scorer, self.training_set, row).mean() for row in rows.tolist()]
        # One transfer, because each makes the processor wait for the GPU.
        return torch.stack(scores).double().cpu().numpy() if scores else np.zeros(0)

    def save_checkpoint(self) -> None:
        if self.training_set.process_group.is_main:
            buffer = io.BytesIO()
            state_dicts = [component.state_dict() for component in self._components]
            torch.save({"state": vars(self.state), "components": state_dicts}, buffer)
            write_atomically(self._checkpoint_path, buffer.getvalue())

    def _read_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint_path.exists():
            return None
        return torch.load(self._checkpoint_path, "cpu", weights_only=True)

    def _should_stop_early(self) -> bool:
        history = self.state.validation_history
        is_pruned = (
            not self.training_set.recipe.keep_all_members
            and len(history) >= _PRUNING_VALIDATION_COUNT
            and min(validation_teer for _, validation_teer in history) > _PRUNING_TEER
        )
        validations_since_best = sum(step > self.state.best_step for step, _ in history)
        return is_pruned or validations_since_best >= _MAX_VALIDATIONS_WITHOUT_IMPROVEMENT

    def _run_validation(self, step: int, live_rows: RowIndices, spoof_rows: RowIndices) -> None:
        state, training_set, scorer = self.state, self.training_set, self.learner.scorer.eval()
        validation_teer = training_set.process_group.compute_on_main(
            lambda: teer(
                self.compute_raw_scores(scorer, live_rows),
                self.compute_raw_scores(scorer, spoof_rows),
            )
        )
        assert validation_teer is not None
        if all(validation_teer <= previous_teer for _, previous_teer in state.validation_history):
            state.best_step, state.best_weights = step, copy.deepcopy(scorer.state_dict())
        state.validation_history.append((step, validation_teer))
        scorer.train()


def run_trainers(trainers: Sequence[Trainer]) -> None:
    """Run every trainer. A single CPU process runs one on each core, as small networks parallelise poorly."""
    group, thread_count = trainers[0].training_set.process_group, torch.get_num_threads()
    is_single_cpu_process = group.world_size == 1 and group.device.type == "cpu"
    worker_count = (
        min(len(trainers), thread_count, os.process_cpu_count() or 1) if is_single_cpu_process else 1
    )
    step_results: SimpleQueue[BaseException | None] = SimpleQueue()  # None for each completed step
    stop_event = threading.Event()

    def run_trainer(trainer: Trainer) -> None:
        try:
            torch.set_num_threads(max(1, thread_count // worker_count))
            if group.device.type == "cuda":
                torch.cuda.set_device(group.device)
            for _ in trainer.run_steps():
                step_results.put(None)
                if stop_event.is_set():
                    trainer.save_checkpoint()
                    return
        except BaseException as error:
            step_results.put(error)

    remaining_steps = range(sum(trainer.learner.step_count - trainer.state.step for trainer in trainers))
    pool = ThreadPoolExecutor(worker_count)
    try:
        for trainer in trainers:
            pool.submit(run_trainer, trainer)
        for _ in (
            track_progress(remaining_steps, "Training", len(remaining_steps))
            if group.is_main
            else remaining_steps
        ):
            if error := step_results.get():
                raise error
    finally:
        stop_event.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
