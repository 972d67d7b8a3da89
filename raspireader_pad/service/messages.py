"""The wire protocol: message types, request parsing and the JSON Schema. See docs/integration.md."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from raspireader_pad.errors import ServiceError
from raspireader_pad.verdict import ImageFormat, Level, Reason, Result, Verdict

MAX_REQUEST_BYTES = 64 * 1024
MAX_NESTING_DEPTH = 16
MAX_ID_LENGTH = 256
DEFAULT_TIMEOUT_S = 10
MAX_TIMEOUT_S = 600
MAX_QUALITY = 100
# The time allowed after a request's deadline for scoring a finger that was captured just before it.
SCORING_GRACE_S = 2.0

CaptureMode = Literal["touch", "press"]
RequestId = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
# An integer is not a valid id, but it is echoed so that the client can match the error reply.
EchoedId = str | int | None
Blocker = Literal["stall", "model", "maintenance", "reader", "lights", "ambient_light", "audit", "lockout"]
# Clients of release 0.1.0 reject any other `blocked_by`, so a new `Blocker` appears only in `cause`.
BlockerCategory = Literal["stall", "model", "maintenance", "reader", "audit"]
ContactPhase = Literal["available", "assigned", "awaiting_lift"]


class _Request(Struct, frozen=True, kw_only=True, tag_field="op"):
    v: Literal[1]


class VerifyRequest(_Request, frozen=True, kw_only=True, tag="verify"):
    id: RequestId
    timeout_ms: Annotated[float, Meta(ge=0, le=MAX_TIMEOUT_S * 1000)] = DEFAULT_TIMEOUT_S * 1000
    mode: CaptureMode = "touch"
    press: bool | None = None  # true is equivalent to `mode` "press"
    level: Level | None = None
    guidance: bool = False  # also send this request's `Guidance` messages to its sender
    image_format: ImageFormat = "png"
    min_quality: Annotated[int, Meta(ge=0, le=MAX_QUALITY)] = 0


class CancelRequest(_Request, frozen=True, kw_only=True, tag="cancel"):
    id: RequestId


class StatusRequest(_Request, frozen=True, kw_only=True, tag="status"):
    id: RequestId | None = None


class BadRequest(Struct, frozen=True):
    id: EchoedId
    detail: str


class Message(Struct, frozen=True, kw_only=True):
    """The base of all replies and events. `id` is the id of the corresponding request."""

    v: Literal[1] = 1
    id: EchoedId
    reader_id: str | None = None  # None from a daemon of release 0.1.0


class CancelReply(Message, frozen=True, kw_only=True):
    found: bool


class Guidance(Message, frozen=True, kw_only=True):
    """`captured` distinguishes the `lift` after a judged capture from the `lift` before another attempt."""

    hint: str
    finger_present: bool
    captured: bool
    prompt: str


class Status(Message, frozen=True, kw_only=True):
    ready: bool
    blocked_by: BlockerCategory | None = None
    cause: str | None = None  # a `Blocker`; the type is open, so that clients accept later additions
    detail: str
    warnings: tuple[str, ...] = ()
    model: str | None
    reader: str
    mode: str
    level: Level | None = None
    contact: ContactPhase | None = None
    simulated: bool
    pending: int
    locked_out_s: float
    verdicts: dict[Verdict, int]
    uptime_s: float
    boot_id: str
    version: str | None = None

    def format_summary(self) -> str:
        readiness = "ready" if self.ready else "not ready"
        parts = [f"{readiness}: {self.detail}".removesuffix(": "), f"{self.reader} reader"]
        parts += [f"model {self.model}"] if self.model else []
        parts += ["locked out after repeated spoofs"] if self.locked_out_s else []
        parts += self.warnings
        return "; ".join(parts) + ("  [simulated]" if self.simulated else "")


class EventMetadata(Struct, frozen=True, kw_only=True):
    """The fields added to every event. A gap in `topic_seq` reveals missed events of one topic."""

    boot_id: str
    seq: int
    topic_seq: int


class ImageInfo(Struct, frozen=True, kw_only=True):
    sha256: str
    ppi: int = 500
    width: int
    height: int
    format: ImageFormat = "png"
    quality: int | None = None  # None from a daemon of release 0.1.0


class VerdictMessage(Message, frozen=True, kw_only=True):
    """`image` is present if and only if the next frame contains the image."""

    verdict: Verdict
    reason: Reason
    detail: str = ""
    score: float | None
    threshold: float | None
    level: Level | None = None
    scores: dict[str, float]
    model: str | None
    simulated: bool
    image: ImageInfo | UnsetType = UNSET
    captured_at: datetime | None = None
    timings_ms: dict[str, float] = {}
    retry_after_s: float | None = None

    @classmethod
    def from_result(cls, result: Result, request_id: EchoedId, captured_at: datetime | None) -> Self:
        """Build the message for `result`, leaving `image` unset."""
        return msgspec.convert({**result.to_dict(), "id": request_id, "captured_at": captured_at}, cls)

    def replace_image_info(self, image_info: ImageInfo | None) -> Self:
        return msgspec.structs.replace(self, image=image_info or UNSET)

    def to_result(self, attachments: Sequence[bytes]) -> Result:
        """Combine the message with the frames after it. Raises `ServiceError` if they are inconsistent."""
        if self.verdict is not self.reason.verdict:
            raise ServiceError(
                f"the daemon sent the verdict {self.verdict} for the reason {self.reason},"
                f" expected {self.reason.verdict}"
            )
        image, quality = None, None
        if self.verdict is Verdict.LIVE:
            if self.image is UNSET or not attachments:
                raise ServiceError("the daemon sent the verdict live without its image")
            image, quality = attachments[0], self.image.quality
            if (digest := hashlib.sha256(image).hexdigest()) != self.image.sha256:
                raise ServiceError(
                    f"the verdict's image has the checksum {digest}, expected {self.image.sha256!r:.80}"
                )
        fields = {name: getattr(self, name) for name in Result.__struct_fields__ if name != "quality"}
        return Result(**{**fields, "image": image, "quality": quality})


def categorize_blocker(blocker: Blocker | None) -> BlockerCategory | None:
    match blocker:
        case "stall" | "model" | "maintenance" | "audit" | None:
            return blocker
    return "reader"


def parse_request(frames: Sequence[bytes]) -> VerifyRequest | CancelRequest | StatusRequest | BadRequest:
    """Parse the frames after the routing envelope. Invalid input gives a `BadRequest`, never an exception."""
    if len(frames[0]) > MAX_REQUEST_BYTES:
        return BadRequest(None, f"the request has {len(frames[0])} bytes (maximum {MAX_REQUEST_BYTES})")
    depth_error = f"the request exceeds the maximum nesting depth of {MAX_NESTING_DEPTH}"
    try:
        fields = msgspec.json.decode(frames[0])
    except RecursionError:
        return BadRequest(None, depth_error)
    except (msgspec.DecodeError, ValueError) as error:
        return BadRequest(None, f"not UTF-8 JSON: {error}")
    if len(frames) > 1:
        return BadRequest(_extract_id(fields), "the request has multiple frames, expected 1")
    if _exceeds_depth(fields, MAX_NESTING_DEPTH):
        return BadRequest(_extract_id(fields), depth_error)
    try:
        return msgspec.convert(fields, VerifyRequest | CancelRequest | StatusRequest)
    except msgspec.ValidationError as error:
        return BadRequest(_extract_id(fields), str(error)[:200])


def build_message_schema() -> dict[str, Any]:
    """Return a JSON Schema that matches any message. `$defs` has `request`, `reply` and `event` subsets."""
    request_types = (VerifyRequest, CancelRequest, StatusRequest)
    references, definitions = msgspec.json.schema_components(
        (*request_types, VerdictMessage, CancelReply, Status, Guidance, EventMetadata)
    )
    *requests, verdict, cancel_reply, status, guidance, event_metadata = references
    categories = {
        "request": {"anyOf": requests},
        "reply": {"anyOf": [verdict, cancel_reply, status, guidance]},
        "event": {"allOf": [event_metadata, {"anyOf": [verdict, guidance, status]}]},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "raspireader-pad messages, version 1",
        "anyOf": [{"$ref": f"#/$defs/{name}"} for name in categories],
        "$defs": categories | definitions,
    }


def _extract_id(fields: object) -> EchoedId:
    match fields:
        case {"id": str(text)} if len(text) <= MAX_ID_LENGTH:
            return text
        case {"id": int(number)} if not isinstance(number, bool) and abs(number) < 2**63:
            return number
    return None


def _exceeds_depth(value: object, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)
