"""Verdicts, reason codes and the detector's result type."""

from enum import StrEnum
from typing import Literal, Self

from msgspec import Struct

# A model's operating points, in order of increasing strictness.
Level = Literal["convenient", "balanced", "strict"]
LEVELS: tuple[Level, ...] = ("convenient", "balanced", "strict")
DEFAULT_LEVEL: Level = "balanced"
ImageFormat = Literal["png", "jpeg2000", "iso19794-4"]


def select_stricter_level(configured: Level, requested: Level | None) -> Level:
    return max(configured, requested or configured, key=LEVELS.index)


class Verdict(StrEnum):
    LIVE = "live"
    SPOOF = "spoof"
    RETRY = "retry"  # the user can correct the cause
    FAULT = "fault"  # a technician must correct the cause


class Reason(StrEnum):
    """All reason codes. Each maps to exactly one verdict."""

    verdict: Verdict

    def __new__(cls, name: str, verdict: Verdict = Verdict.FAULT) -> Self:
        reason = str.__new__(cls, name)
        reason._value_ = name
        reason.verdict = verdict
        return reason

    OK = "ok", Verdict.LIVE

    ATTACK_DETECTED = "attack_detected", Verdict.SPOOF

    TIMEOUT = "timeout", Verdict.RETRY
    CANCELLED = "cancelled", Verdict.RETRY
    BUSY = "busy", Verdict.RETRY
    LOCKED_OUT = "locked_out", Verdict.RETRY
    NO_FINGER = "no_finger", Verdict.RETRY
    PARTIAL_FINGER = "partial_finger", Verdict.RETRY
    SMEARED_FINGER = "smeared_finger", Verdict.RETRY
    FINGER_MOVED = "finger_moved", Verdict.RETRY
    PRESS_TOO_LIGHT = "press_too_light", Verdict.RETRY
    PRESS_TOO_SHORT = "press_too_short", Verdict.RETRY
    TOO_BRIGHT = "too_bright", Verdict.RETRY
    LOW_QUALITY = "low_quality", Verdict.RETRY

    BAD_REQUEST = "bad_request", Verdict.FAULT
    CAMERA_LOST = "camera_lost", Verdict.FAULT
    BAD_FRAMES = "bad_frames", Verdict.FAULT
    WRONG_INPUT = "wrong_input", Verdict.FAULT
    UNREADABLE_INPUT = "unreadable_input", Verdict.FAULT
    OVERSIZED_INPUT = "oversized_input", Verdict.FAULT
    REPLAY_FINISHED = "replay_finished", Verdict.FAULT
    NO_MODEL = "no_model", Verdict.FAULT
    MAINTENANCE = "maintenance", Verdict.FAULT
    AUDIT_FAILED = "audit_failed", Verdict.FAULT
    MODEL_ERROR = "model_error", Verdict.FAULT
    INTERNAL_ERROR = "internal_error", Verdict.FAULT


class Result(Struct, frozen=True, kw_only=True):
    """A verdict with its reason and scores.

    Scores range from 0 to 1; higher means more likely a spoof. `score` is None if nothing was scored.
    `image` is the processed view, as PNG unless another format was requested, and is set only for `live`.
    """

    reason: Reason
    detail: str = ""
    score: float | None = None
    threshold: float | None = None
    level: Level | None = None  # the operating point that `threshold` belongs to
    scores: dict[str, float] = {}
    model: str | None = None
    simulated: bool = False
    image: bytes | None = None
    timings_ms: dict[str, float] = {}
    retry_after_s: float | None = None  # set only for `locked_out`
    # Only a result from the daemon has these.
    quality: int | None = None  # of `image`, from 0 to 100
    reader_id: str | None = None

    @property
    def verdict(self) -> Verdict:
        return self.reason.verdict

    def to_dict(self) -> dict[str, object]:
        """Return the verdict and all fields except `image`, as JSON-serialisable values."""
        fields = {name: getattr(self, name) for name in self.__struct_fields__ if name != "image"}
        for name in "retry_after_s", "quality", "reader_id":
            if fields[name] is None:
                del fields[name]
        return {"verdict": self.verdict, **fields}

    def __repr__(self) -> str:
        # Omit the image, so that logging a result does not log a fingerprint.
        return f"Result({self.to_dict()})"

    def __bool__(self) -> bool:
        # Otherwise `if reader.verify():` would accept every spoof.
        return self.verdict is Verdict.LIVE
