"""The training pipeline, from labelled presentations to a model directory."""

import logging
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from raspireader_pad.datasets.finding import Sample
from raspireader_pad.errors import DataError
from raspireader_pad.evaluation.calibration import calibrate_stills, compute_member_teer
from raspireader_pad.evaluation.press_calibration import calibrate_press
from raspireader_pad.filesystem import require_empty_directory
from raspireader_pad.progress import track_progress
from raspireader_pad.scoring.manifest import FORMAT_VERSION, HeldOutScore, Manifest, Member
from raspireader_pad.scoring.model import Model
from raspireader_pad.training.cross_fitting import MemberFit, collect_held_out_scores
from raspireader_pad.training.dataset import CacheIndex, CropCache, Partition
from raspireader_pad.training.diagnostics import save_diagnostics
from raspireader_pad.training.distributed import ProcessGroup, open_process_group
from raspireader_pad.training.learner import Plan, Setting
from raspireader_pad.training.members import plan_members
from raspireader_pad.training.press import (
    PressDataset,
    has_live_presses,
    is_clip_dataset,
    train_press_only_model,
)
from raspireader_pad.training.recipes import Recipe
from raspireader_pad.training.sensor import infer_sensor_spec
from raspireader_pad.training.trainer import MAX_VALIDATION_TEER, run_trainers
from raspireader_pad.training.workspace import get_training_directory, open_workspace

log = logging.getLogger(__name__)

_NO_SPOOFS_NOTE = (
    "The data has no spoofs, so the step counts and fusion weights are fixed, and APCER is unmeasured."
)


def train_model(
    samples: Sequence[Sample],
    output_directory: Path,
    recipe: Recipe,
    *,
    recipe_name: str,
    seed: int,
    keep_samples: bool = False,
) -> Manifest | None:
    """Train a model, write it to `output_directory` and return its manifest.

    `keep_samples` also saves the generators' images, which can resemble the training prints.
    Under `torchrun`, only rank 0 writes the model; the other ranks return None.
    """
    require_empty_directory(output_directory)
    if not any(sample.meta.label == "live" for sample in samples):
        raise DataError(f"training needs live presentations, but the data has only spoofs ({len(samples)})")
    with (
        open_process_group() as group,
        open_workspace(output_directory, samples, (recipe, seed), group) as work_directory,
    ):
        if recipe.press and is_clip_dataset(samples):
            if not group.is_main:
                return None
            model = train_press_only_model(samples, recipe, recipe_name=recipe_name, seed=seed)
            model.write(output_directory)
            return model.manifest

        sensor = group.compute_on_main(lambda: infer_sensor_spec(samples))
        setting = Setting(sensor.inputs, recipe)
        plans = plan_members(setting)
        cache = CropCache(samples, sensor, [plan.crop for plan in plans], work_directory)
        cache_index = _populate_cache(cache, group)
        usable_samples = [samples[index] for index in cache_index.sample_indices]
        metas = [sample.meta for sample in usable_samples]
        partition = Partition(metas, seed, cross_fitted=any(plan.merge for plan in plans))
        plans = _select_trainable_plans(plans, partition, setting.notes)
        if not recipe.keep_all_members and not partition.is_spoof.any():
            plans = _select_weighted_plans(plans, setting.notes)

        # The press member comes before the slow networks, so that an error in the clips is reported early.
        press = None
        if group.is_main and recipe.press and has_live_presses(usable_samples):
            clips = PressDataset(usable_samples, sensor, recipe.press_descriptor)
            press = clips.train_member(partition.folds[clips.rows], partition.is_spoof[clips.rows])

        tracked_plans = track_progress(plans, "Building the members", len(plans)) if group.is_main else plans
        fits = {
            plan.name: MemberFit(plan, cache, partition, recipe, group, seed, work_directory)
            for plan in tracked_plans
        }
        if group.is_main:
            log.info("Training %s on %s (processes: %d)", ", ".join(fits), group.device, group.world_size)
        run_trainers([trainer for fit in fits.values() for trainer in fit.all_trainers])
        group.wait_at_barrier()
        if not group.is_main:
            return None

        held_out = collect_held_out_scores(list(fits.values()), partition)
        uncalibrated_manifest = Manifest(
            format=FORMAT_VERSION,
            simulated=any(meta.simulated for meta in metas),
            recipe=recipe_name,
            seed=seed,
            inputs=sensor.inputs,
            profile=sensor.profile,
            members=[_build_member(plan, held_out) for plan in plans],
            fusion=recipe.fusion,
            target_bpcer=recipe.target_bpcer,
            training_data=partition.summary,
            training_notes=cache_index.notes + setting.notes + (press.notes if press else []),
            apcer_notes=[] if partition.is_spoof.any() else [_NO_SPOOFS_NOTE],
        )
        if not recipe.keep_all_members:
            uncalibrated_manifest, held_out = _drop_unused_members(uncalibrated_manifest, held_out)
        manifest = calibrate_stills(uncalibrated_manifest, held_out)
        members, graphs = [], {}
        for member in track_progress(manifest.members, "Exporting", len(manifest.members)):
            exported, graphs[member.name] = fits[member.name].export_graph(member)
            members.append(exported)
        manifest = replace(manifest, members=members)
        if press:
            held_out = [replace(score, press=press.scores.get(row)) for row, score in enumerate(held_out)]
            manifest = calibrate_press(replace(manifest, press=press.member), held_out)

        save_diagnostics(
            [trainer for fit in fits.values() for trainer in fit.fold_trainers],
            get_training_directory(output_directory),
            keep_samples=keep_samples,
        )
        digests = frozenset(cache_index.digests).union(press.digests if press else ())
        Model(manifest, graphs, held_out, digests, press.svm if press else None).write(output_directory)
        return manifest


def _populate_cache(cache: CropCache, group: ProcessGroup) -> CacheIndex:
    """Populate `cache` once on each node, and check that all nodes have the same data."""
    if group.is_local_main:
        cache.populate_stores()
    group.wait_at_barrier()
    index = cache.read_index()
    main_digests = group.compute_on_main(lambda: index.digests)
    if index.digests != main_digests:
        raise DataError(
            f"the {len(index.digests)} presentations on node {group.node_rank} differ from "
            f"the {len(main_digests)} of rank 0; every machine needs the same data"
        )
    return index


def _select_trainable_plans(plans: list[Plan], partition: Partition, notes: list[str]) -> list[Plan]:
    """Exclude the two-class members unless at least two folds contain spoofs."""
    if partition.spoof_fold_count >= 2:
        return plans
    reason = "needs spoofs of at least 2 subjects"
    notes += [f"{plan.name} is excluded, as it {reason}." for plan in plans if not plan.one_class]
    if not any(plan.one_class for plan in plans):
        raise DataError(
            f"every member of this recipe {reason} in different folds; "
            f"the data has spoofs in {partition.spoof_fold_count} of {partition.fold_count} folds"
        )
    return [plan for plan in plans if plan.one_class]


def _select_weighted_plans(plans: list[Plan], notes: list[str]) -> list[Plan]:
    """Exclude the members that could only get a weight from spoofs, unless that is all of them."""
    weighted = [plan for plan in plans if plan.weight or plan.merge] or plans
    notes += [
        f"{plan.name} is excluded, as it needs spoofs to be validated on."
        for plan in plans
        if plan not in weighted
    ]
    return weighted


def _build_member(plan: Plan, held_out: list[HeldOutScore]) -> Member:
    """Return the manifest entry of `plan`, before calibration and export."""
    teer = compute_member_teer(plan.name, held_out)
    return Member(
        name=plan.name,
        crop=plan.crop,
        one_class=plan.one_class,
        # The paper's networks reject unseen skin tones, so they count only with a low validation TEER.
        may_veto=bool(plan.merge) or (teer is not None and teer <= MAX_VALIDATION_TEER),
        multiply_adds=0,
        test_logit=0,
        weight=plan.weight,
        live_only_weight=plan.weight if plan.one_class else 0,
    )


def _drop_unused_members(
    manifest: Manifest, held_out: list[HeldOutScore]
) -> tuple[Manifest, list[HeldOutScore]]:
    """Remove the members that calibration gives no weight, so that they are not run."""
    unused = {
        member.name: member.teer
        for member in calibrate_stills(manifest, held_out).members
        if not member.weight and not member.live_only_weight
    }
    notes = [
        f"{name} is excluded, as it got no weight"
        + ("." if teer is None else f" with a held-out TEER of {teer:.0%}.")
        for name, teer in unused.items()
    ]

    def filter_scores(scores: dict[str, float]) -> dict[str, float]:
        return {name: score for name, score in scores.items() if name not in unused}

    members = [member for member in manifest.members if member.name not in unused]
    return replace(manifest, members=members, training_notes=manifest.training_notes + notes), [
        replace(
            trial,
            raw_scores=filter_scores(trial.raw_scores),
            unseen_raw_scores=filter_scores(trial.unseen_raw_scores),
            in_sample_members=[name for name in trial.in_sample_members if name not in unused],
        )
        for trial in held_out
    ]
