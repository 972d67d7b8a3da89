"""The schemas of a model's `manifest.json` and `held_out.json`.

A field's stored key is its attribute name, unless `field(name=...)` gives another. Changing a stored key
requires a new `FORMAT_VERSION` and a step in `migrate_manifest`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from raspireader_pad.descriptors.registry import FIXED_LENGTH_DESCRIPTORS
from raspireader_pad.imaging.specs import CropSpec, PressSpec, ViewSpec, list_crop_views
from raspireader_pad.profile import Ppi, Profile, View
from raspireader_pad.verdict import Level

FORMAT_VERSION = 2
MIN_FORMAT_VERSION = 1
UNSPECIFIED_MATERIAL = "unspecified"
PRESS_MEMBER_NAME = "press"

Fraction = Annotated[float, Meta(ge=0, le=1)]
PositiveFloat = Annotated[float, Meta(gt=0)]
MemberName = Annotated[str, Meta(pattern=r"\A[a-z0-9_]{1,64}\Z")]


class ErrorRate(Struct, frozen=True, kw_only=True):
    """`errors` in `count` presentations from `groups` subjects, with 95% confidence bounds."""

    value: Fraction
    low: Fraction
    high: Fraction
    errors: int
    count: int
    groups: int


class OperatingPoint(Struct, frozen=True, kw_only=True):
    """A level's threshold, and its cross-validated error rates. Each APCER is that of the worst material."""

    threshold: Annotated[float, Meta(gt=0, lt=1)]
    bpcer: ErrorRate | None = None
    apcer: ErrorRate | None = None
    worst_material: str | None = None  # None if no spoof is accepted
    worst_materials: list[str] = []  # it, and the materials that tie with it
    unseen_apcer: ErrorRate | None = None  # leave-one-material-out


class ErrorComparison(Struct, frozen=True, kw_only=True):
    """The errors of a model before and after a calibration, on the same `count` presentations."""

    count: int
    errors_before: int
    errors_after: int


class Member(Struct, frozen=True, kw_only=True):
    """A scorer of still views. Its raw score is the mean of the logits that `NAME.onnx` gives its crops."""

    name: MemberName
    crop: CropSpec
    one_class: bool  # fitted on live fingers only
    may_veto: bool = True  # false for a one-class member that was not validated on spoofs
    multiply_adds: int
    test_logit: float  # the expected raw score of the test vector
    live_mean: float = field(name="centre", default=0.0)  # of the raw scores of held-out live fingers
    live_std: PositiveFloat = field(name="spread", default=1.0)
    weight: Annotated[float, Meta(ge=0)] = 0.0  # in the two-class evidence
    live_only_weight: Annotated[float, Meta(ge=0)] = 0.0
    # At this z-score or above, the member rejects a presentation regardless of its weight.
    veto_z_score: PositiveFloat | None = field(name="veto", default=None)
    teer: Fraction | None = None


class PressMember(Struct, frozen=True, kw_only=True):
    """The scorer of press clips in `press.npz`, and the parameters of its fusion with the still members."""

    name: str = PRESS_MEMBER_NAME
    descriptor: str
    clip_spec: PressSpec = field(name="clips")
    ppi: Ppi | None = None  # set if the training clips had no stills and declared a resolution
    one_class: bool = False
    multiply_adds: int = 0  # of the classifier
    test_score: float = 0.0  # the expected raw score of the test vector
    live_mean: float = field(name="centre", default=0.0)  # of the raw scores of held-out live presses
    live_std: PositiveFloat = field(name="spread", default=1.0)
    teer: Fraction | None = None
    weight: Fraction = 0.5  # the stills have 1 - weight
    still_mean: float = field(name="still_centre", default=0.0)  # of the still members' fused evidence
    still_std: PositiveFloat = field(name="still_spread", default=1.0)
    # The combined evidence that maps to the model's threshold.
    evidence_threshold: float = field(name="limit", default=0.0)
    # Error rates of the fused verdict on presentations with a press. A failed check counts as a rejection.
    bpcer: ErrorRate | None = None
    apcer: ErrorRate | None = None
    fused_teer: Fraction | None = None

    def __post_init__(self) -> None:
        if self.descriptor not in FIXED_LENGTH_DESCRIPTORS:
            raise ValueError(f"descriptor {self.descriptor!r} is not supported by this release")


class TrainingDataSummary(Struct, frozen=True, kw_only=True):
    live_count: int = field(name="live")
    live_subject_count: int = field(name="live_subjects")
    spoof_counts: dict[str, int] = field(name="spoofs")  # by material
    spoof_subject_count: int = field(name="spoof_subjects")


class Manifest(Struct, frozen=True, kw_only=True):
    format: int
    trained_format: int = FORMAT_VERSION  # the format when the members were trained; recalibration keeps it
    simulated: bool
    recipe: str
    seed: int
    inputs: dict[View, ViewSpec]  # the views that a presentation must contain
    profile: Profile | None
    members: Annotated[list[Member], Meta(max_length=32)]  # the still members
    press: PressMember | None = None
    fusion: Literal["weighted", "mean"]
    live_only_limit: float | None = None  # the live-only evidence that maps to `threshold`
    # `threshold`, `bpcer` and `apcer` are the default level's. Format 1 pools the materials in `apcer`.
    threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.0  # an uncalibrated model accepts nothing
    levels: dict[Level, OperatingPoint] = {}
    target_bpcer: Fraction
    bpcer: ErrorRate | None = None
    apcer: ErrorRate | None = None
    unseen_apcer: ErrorRate | None = None  # leave-one-material-out
    teer: Fraction | None = None
    training_data: TrainingDataSummary = field(name="data")
    training_notes: list[str] = field(name="notes")  # excluded data and members; recalibration keeps them
    apcer_notes: list[str] = []  # limits of the APCER measured in training; recalibration clears them
    calibration_notes: list[str] = []  # about the latest recalibration
    calibration_comparison: dict[str, ErrorComparison] = {}  # by group of presentations

    def __post_init__(self) -> None:
        names = [member.name for member in self.members]
        if len(set(names)) < len(names):
            raise ValueError(f"member names must be unique: {', '.join(names)}")
        if missing := {member.crop.view for member in self.members} - set(list_crop_views(self.inputs)):
            raise ValueError(f"members require views that inputs lacks: {', '.join(sorted(missing))}")
        if not self.members and not self.press:
            raise ValueError("members is empty and press is null; expected at least one member")
        if self.threshold and self.members and not any(member.weight for member in self.members):
            raise ValueError("every member has weight 0; expected at least one positive weight")

    def get_threshold(self, level: Level) -> float:
        """Return the threshold of `level`. A stricter level's is never higher, whatever `levels` contains."""
        if level == "balanced" or level not in self.levels:
            return self.threshold
        return (min if level == "strict" else max)(self.threshold, self.levels[level].threshold)

    def get_operating_point(self, level: Level) -> OperatingPoint:
        """Return the entry of `levels`, or the default level's values if there is none."""
        return self.levels.get(level) or OperatingPoint(
            threshold=self.threshold, bpcer=self.bpcer, apcer=self.apcer
        )

    @property
    def notes(self) -> list[str]:
        """All notes, for display."""
        calibration_notes = (f"Calibration: {note}" for note in self.calibration_notes)
        return [*self.training_notes, *self.apcer_notes, *calibration_notes]


class PressScore(Struct, frozen=True, kw_only=True):
    raw_score: float = field(name="raw")
    checks_passed: bool = field(name="passed")


class HeldOutScore(Struct, frozen=True, kw_only=True):
    """One presentation's raw scores, for fitting the fusion and measuring error rates."""

    subject: int  # an index, so that subject names stay out of the model
    fold: int
    material: str | None  # None for a live finger
    raw_scores: dict[str, float] = field(name="raw")  # by member
    # Members that were fitted on this presentation, whose scores are therefore not held out.
    in_sample_members: list[str] = field(name="seen_by", default_factory=list)
    press: PressScore | None = None
    # For a spoof: the scores of the two-class members, refitted without its material.
    unseen_raw_scores: dict[str, float] = field(name="raw_unseen", default_factory=dict)


def migrate_manifest(manifest: Manifest) -> Manifest:
    """Convert a manifest of any supported format to `FORMAT_VERSION`."""
    if manifest.format != 1:
        return manifest
    # Format 1 stores all notes under one key, and only their text identifies their category.
    calibration_prefix = "Calibration: "
    training_notes, apcer_notes, calibration_notes = [], [], []
    for note in manifest.training_notes:
        if note.startswith(calibration_prefix):
            calibration_notes.append(note.removeprefix(calibration_prefix))
        elif "APCER" in note:
            apcer_notes.append(note)
        else:
            training_notes.append(note)
    return replace(
        manifest,
        format=2,
        trained_format=1,
        training_notes=training_notes,
        apcer_notes=apcer_notes,
        calibration_notes=calibration_notes,
    )
