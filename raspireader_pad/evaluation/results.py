"""The schema of `evaluate --json`. A metric that cannot be computed from the data is None."""

from msgspec import Struct, field

from raspireader_pad.evaluation.confidence import Interval
from raspireader_pad.presentation import Label
from raspireader_pad.scoring.manifest import ErrorRate
from raspireader_pad.verdict import Level


class Provenance(Struct, frozen=True, kw_only=True):
    """The source of the trials. None means unknown, as for a score file."""

    data: str = ""
    model: str | None = None  # the model's digest
    level: Level | None = None  # of the model; None if a threshold was given instead
    higher_means: Label = "spoof"  # the direction of the scores and the threshold
    simulated: bool | None = None
    duplicates: int | None = None  # presentations with the same pixels as an earlier one
    overlap: int | None = None  # presentations that the model was trained on


class TrialCounts(Struct, frozen=True, kw_only=True):
    live: int
    spoof: int
    live_subjects: int  # a presentation without a subject counts as its own subject
    spoof_subjects: int
    without_subject: int


class UnjudgedSummary(Struct, frozen=True, kw_only=True):
    fraction: float = field(name="share")
    count: int
    by_label: dict[Label, int]
    fraction_by_label: dict[Label, float | None] = field(name="share_by_label")
    by_reason: dict[str, int]


class ConfidenceBounds(Struct, frozen=True, kw_only=True):
    teer: Interval | None
    apcer: ErrorRate | None
    apcer_worst: ErrorRate | None
    bpcer: ErrorRate | None


class MaterialMetrics(Struct, frozen=True, kw_only=True):
    """Error rates of one material's attacks against all live presentations."""

    count: int
    unjudged: int
    apcer: ErrorRate | None
    teer: float | None
    tdr_at_fdr: float | None


class MemberMetrics(Struct, frozen=True, kw_only=True):
    """One member's standalone error rates and fusion weight."""

    name: str
    weight_fraction: float | None = field(name="share")  # of the total fusion weight
    teer: float | None
    bpcer20: float | None
    teer_by_material: dict[str, float | None]


class Evaluation(Provenance, frozen=True, kw_only=True):
    summary: str = ""  # states `fit_for_door`, with the error rates and their bounds
    fit_for_door: bool | None = None  # None if APCER cannot be measured
    teer: float | None
    bpcer20: float | None
    threshold: float | None
    apcer: float | None
    bpcer: float | None
    apcer_by_material: dict[str, float]
    worst_material: str | None  # None if no spoof is accepted
    worst_materials: list[str]  # it, and the materials that tie with it
    apcer_worst: float | None
    fdr: float
    tdr_at_fdr: float | None
    bounds: ConfidenceBounds
    counts: TrialCounts
    unjudged: UnjudgedSummary
    materials: dict[str, MaterialMetrics]  # by descending APCER, then by descending TEER
    members: list[MemberMetrics]
    warnings: list[str] = []  # conditions that may invalidate the metrics
    notes: list[str] = []  # limitations of the sample
