"""The captures to collect from each person, and the sample size that a target error bound requires."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from raspireader_pad.errors import ConfigError
from raspireader_pad.evaluation.formatting import format_target_rate
from raspireader_pad.presentation import Label
from raspireader_pad.scoring.error_rates import estimate_error_rate

FINGER_NAMES = tuple(
    f"{hand}-{finger}"
    for finger in ("index", "middle", "thumb", "ring", "little")
    for hand in ("right", "left")
)
_MATERIAL_PATTERN = r"\A[a-z0-9][a-z0-9_-]{0,39}\Z"
_RESERVED_NAMES = ("live", "spoof", "fake", "press")  # directory names with a meaning in a dataset


class CaptureStep(Struct, frozen=True):
    """One capture of a live finger or, if `material` is set, of a spoof of that finger."""

    finger: str
    impression: int  # from 0
    material: str | None = None

    @property
    def label(self) -> Label:
        return "spoof" if self.material else "live"

    @property
    def name(self) -> str:
        """The step's identifier. It is stored, in directory names and in collection.json."""
        # In a directory name, an underscore terminates the subject.
        return f"{self.material or 'live'}-{self.finger}-{self.impression + 1}".replace("_", "+")

    @property
    def description(self) -> str:
        """The prompt for this step. It is equal for all impressions of one finger or material."""
        finger = self.finger.replace("-", " ") + ("" if "thumb" in self.finger else " finger")
        return f"{self.material} spoof" if self.material else f"live {finger}"


class CollectionPlan(Struct, frozen=True, kw_only=True):
    """Field names are both keys of collection.json and options of `collect`."""

    fingers: Annotated[int, Meta(ge=1, le=len(FINGER_NAMES))] = 4
    impressions: Annotated[int, Meta(ge=1, le=50)] = 2
    materials: tuple[Annotated[str, Meta(pattern=_MATERIAL_PATTERN)], ...] = (
        "gelatin",
        "woodglue",
        "playdoh",
    )
    press: bool = False
    bound: Annotated[float, Meta(ge=0.001, le=0.5)] = 0.1  # target upper bound on each error rate

    def apply_overrides(self, **overrides: object) -> Self:
        """Return a validated copy with the `overrides` that are not None."""
        changes = {name: value for name, value in overrides.items() if value is not None}
        try:
            return msgspec.convert(msgspec.structs.asdict(self) | changes, type(self))
        except msgspec.ValidationError as error:
            values = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            cause = str(error).replace("`$.", "`")
            raise ConfigError(f"invalid collection plan ({values}): {cause}") from error

    def list_steps(self) -> list[CaptureStep]:
        impressions = range(self.impressions)
        live_steps = [
            CaptureStep(finger, impression)
            for finger in FINGER_NAMES[: self.fingers]
            for impression in impressions
        ]
        spoof_steps = [
            CaptureStep(FINGER_NAMES[0], impression, material)
            for material in self.materials
            for impression in impressions
        ]
        return live_steps + spoof_steps


def parse_material(text: str) -> str:
    name = "_".join(text.lower().split())
    if not re.match(_MATERIAL_PATTERN, name) or name in _RESERVED_NAMES:
        raise ConfigError(
            f"invalid material name {name!r}; use up to 40 letters, digits, - and _, "
            f"and avoid the reserved names {', '.join(_RESERVED_NAMES)}"
        )
    return name


def parse_materials(text: str) -> tuple[str, ...]:
    """Parse material names separated by commas or semicolons. `none` stands for no material."""
    names = [parse_material(name) for name in re.split("[,;]", text) if name.strip()]
    return tuple(dict.fromkeys(name for name in names if name != "none"))


class LabelStatistics(Struct, frozen=True, kw_only=True):
    """The sample size for one label, and the shortfall from the target bound."""

    capture_count: int = field(name="captures")
    person_count: int = field(name="people")
    bound: float  # upper confidence bound on the error rate, assuming no errors
    missing_person_count: int = field(name="more_people")
    missing_capture_count: int = field(name="more_captures")


class CollectionStatistics(Struct, frozen=True, kw_only=True):
    """The `tally` in the output of `collect --json`."""

    target_bound: float = field(name="wanted_bound")
    live: LabelStatistics
    spoof: LabelStatistics

    def format_summary(self) -> list[str]:
        return [
            self._format_label("Live", "BPCER", self.live),
            self._format_label("Spoofs", "APCER", self.spoof),
            "These bounds assume that all captures are held out from training and none is misclassified.",
        ]

    def _format_label(self, title: str, rate_name: str, statistics: LabelStatistics) -> str:
        people = "1 person" if statistics.person_count == 1 else f"{statistics.person_count} people"
        sample = f"{statistics.capture_count} from {people}"
        if statistics.capture_count:
            sample += f", enough to bound {rate_name} at {statistics.bound:.0%}"
        requirement = (
            f"needs {statistics.missing_person_count} more people "
            f"({statistics.missing_capture_count} captures)"
            if statistics.missing_person_count
            else "needs no more people"
        )
        return f"{title}: {sample}. A bound of {format_target_rate(self.target_bound)} {requirement}."


def compute_collection_statistics(
    plan: CollectionPlan, live_subjects: Sequence[str], spoof_subjects: Sequence[str]
) -> CollectionStatistics:
    """`live_subjects` and `spoof_subjects` hold the pseudonym of each capture."""
    live_per_person = plan.fingers * plan.impressions
    spoofs_per_person = max(1, len(plan.materials)) * plan.impressions
    return CollectionStatistics(
        target_bound=plan.bound,
        live=_compute_label_statistics(live_subjects, live_per_person, plan.bound),
        spoof=_compute_label_statistics(spoof_subjects, spoofs_per_person, plan.bound),
    )


def _compute_label_statistics(
    subjects: Sequence[str], captures_per_person: int, target_bound: float
) -> LabelStatistics:
    capture_counts = list(Counter(subjects).values())

    def compute_bound(extra_person_count: int) -> float:
        """Use the same estimator as a model's error rates, which groups captures by person."""
        group_sizes = np.array(capture_counts + [captures_per_person] * extra_person_count, np.intp)
        groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
        return estimate_error_rate(np.zeros(len(groups), bool), groups).high

    search_limit = 1
    while compute_bound(search_limit) > target_bound:
        search_limit *= 2
    missing_person_count = bisect_left(
        range(search_limit), True, key=lambda count: compute_bound(count) <= target_bound
    )
    return LabelStatistics(
        capture_count=len(subjects),
        person_count=len(capture_counts),
        bound=compute_bound(0),
        missing_person_count=missing_person_count,
        missing_capture_count=missing_person_count * captures_per_person,
    )
