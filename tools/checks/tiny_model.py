"""A model and presentations small enough for long runs: a verdict takes about a millisecond.

The model's only member scores a crop by its mean brightness. It detects no real spoof, but it exercises
preprocessing, ONNX Runtime and fusion, and gives each finger a distinct score.
"""

from pathlib import Path

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto, helper

from raspireader_pad.imaging.specs import CropSpec, ViewSpec
from raspireader_pad.presentation import Meta, Presentation
from raspireader_pad.profile import Profile
from raspireader_pad.scoring.detector import MemberNetwork
from raspireader_pad.scoring.manifest import (
    FORMAT_VERSION,
    HeldOutScore,
    Manifest,
    Member,
    OperatingPoint,
    TrainingDataSummary,
)
from raspireader_pad.scoring.model import Model
from raspireader_pad.verdict import Level

IMAGE_SIDE = 96
LIVE_FINGERS, SPOOF_FINGERS = range(8), range(40, 48)  # finger numbers, by the model's verdict


def make_presentation(finger_number: int) -> Presentation:
    """Render concentric ridges whose mean brightness increases with `finger_number`."""
    y, x = np.mgrid[:IMAGE_SIDE, :IMAGE_SIDE]
    ridges = np.cos(np.hypot(x - 30, y + 20 + finger_number) * 2 * np.pi / 9)
    image = (100 + finger_number + 90 * ridges).astype(np.uint8)
    return Presentation({"processed": image}, Meta(ppi=500, simulated=True))


def write_model(
    directory: Path,
    variant: int = 0,
    *,
    levels: dict[Level, float] | None = None,
    profile: Profile | None = None,
) -> Path:
    """Write a model to `directory`. Variants give the same verdicts, but different scores and digests.

    `levels` gives thresholds. With a `profile`, the model takes that reader's views and accepts every finger.
    """
    crop = CropSpec(view="processed", placement="region", side=64, ppi=500)
    nodes = [
        helper.make_node("Cast", ["crops"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["pixels"], ["logits"], axes=[1, 2, 3], keepdims=0),
    ]
    crops = helper.make_tensor_value_info("crops", TensorProto.UINT8, [1, crop.side, crop.side, 1])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1])
    graph = helper.make_model(
        helper.make_graph(nodes, "brightness", [crops], [logits]),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 13)],
    ).SerializeToString()
    test_logit = MemberNetwork(graph).compute_test_logit()
    member = Member(name="brightness", crop=crop, one_class=True, multiply_adds=0, test_logit=test_logit)
    image_size = (IMAGE_SIDE, IMAGE_SIDE)
    inputs = {"processed": ViewSpec(colour=False, ppi=500, min_size=image_size, max_size=image_size)}
    if profile:
        sizes = {view: (min(geometry.size), max(geometry.size)) for view, geometry in profile.views.items()}
        inputs = {
            view: ViewSpec(colour=True, ppi=profile.ppi, min_size=size, max_size=size)
            for view, size in sizes.items()
        }
    live_mean, live_std = (128, 128) if profile else (103, 6)
    manifest = Manifest(
        format=FORMAT_VERSION,
        simulated=True,
        recipe="tiny",
        seed=variant,
        inputs=inputs,
        profile=profile,
        members=[replace(member, live_mean=live_mean + variant / 8, live_std=live_std, weight=1)],
        fusion="weighted",
        threshold=0.5,
        levels={level: OperatingPoint(threshold=value) for level, value in (levels or {}).items()},
        target_bpcer=0.01,
        training_data=TrainingDataSummary(
            live_count=0, live_subject_count=0, spoof_counts={}, spoof_subject_count=0
        ),
        training_notes=["An untrained test fixture. It detects no spoofs."],
    )
    held_out = [
        HeldOutScore(subject=number, fold=0, material=None, raw_scores={member.name: 99.5 + number})
        for number in LIVE_FINGERS
    ]
    Model(manifest, {member.name: graph}, held_out, frozenset()).write(directory)
    return directory
