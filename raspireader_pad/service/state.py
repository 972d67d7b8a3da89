"""The immutable state, events and effects of `state_machine`. Times are `time.monotonic` values."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from raspireader_pad.config import Config
from raspireader_pad.errors import UnscorableError
from raspireader_pad.service.lockout import Lockout
from raspireader_pad.service.messages import ContactPhase, EchoedId, ImageInfo
from raspireader_pad.verdict import ImageFormat, Level, Result

if TYPE_CHECKING:
    from raspireader_pad.presentation import Presentation
    from raspireader_pad.service.drift import ImageQuality
    from raspireader_pad.service.transport import Sender


@dataclass(frozen=True)
class PrintOptions:
    image_format: ImageFormat = "png"
    min_quality: int = 0


@dataclass(frozen=True)
class Job:
    """A request, from its arrival to its verdict. A continuous-mode job has no `sender`."""

    token: int  # unique within one run of the daemon
    sender: "Sender | None"
    request_id: EchoedId
    arrival_time: float
    deadline: float = math.inf
    level: Level | None = None
    is_press_due: bool = False
    print_options: PrintOptions = PrintOptions()
    is_guided: bool = False  # the sender gets guidance before the verdict


@dataclass(frozen=True)
class Capture:
    """The job that the worker is running."""

    job: Job
    stall_deadline: float
    has_contact: bool = False  # a finger was captured, so the capture can no longer be interrupted
    is_follow_up: bool = False  # the press that follows a scored touch; it cannot be interrupted either
    is_touch_spoof: bool = False  # that touch scored as a spoof
    was_lifted: bool = False
    is_interrupted: bool = False  # the job resumes afterwards
    is_cancelled: bool = False
    rejection: UnscorableError | None = None  # replaces whatever the worker returns
    is_abandoned: bool = False  # already answered with an error


@dataclass(frozen=True)
class Contact:
    """The status of whatever touches the platen. `owner` is the token of the job that it is assigned to."""

    phase: ContactPhase = "available"
    since: float = -math.inf
    owner: int | None = None


@dataclass(frozen=True)
class ScoringOutcome:
    result: Result
    captured_at: datetime | None = None
    presentation: "Presentation | None" = None  # set if the capture is to be saved
    quality: "ImageQuality | None" = None  # set for a scored touch if metrics are enabled
    has_press: bool = False
    is_doubtful: bool = False
    image_info: ImageInfo | None = None  # set if `result` has an image


@dataclass(frozen=True)
class Reply:
    """A verdict that is decided, and waits for its audit record."""

    job: Job
    outcome: ScoringOutcome
    requires_record: bool
    deadline: float


@dataclass(frozen=True)
class State:
    queue: tuple[Job, ...] = ()
    capture: Capture | None = None
    unsent_replies: tuple[Reply, ...] = ()
    contact: Contact = field(default_factory=Contact)
    lockout: Lockout = field(default_factory=Lockout)
    maintenance_count: int = 0  # tasks that have not started
    maintenance_start_time: float | None = None
    is_stopping: bool = False
    next_token: int = 0

    def list_pending_jobs(self) -> list[Job]:
        """Return the clients' jobs that have no verdict yet."""
        active_jobs = [self.capture.job] if self.capture and not self.capture.is_abandoned else []
        return [job for job in (*active_jobs, *self.queue) if job.sender]

    def list_unanswered_jobs(self) -> list[Job]:
        """Return the pending jobs, and those whose verdict is not sent yet."""
        return [*self.list_pending_jobs(), *(reply.job for reply in self.unsent_replies if reply.job.sender)]

    def get_next_deadline(self) -> float:
        deadlines = [job.deadline for job in self.queue] + [reply.deadline for reply in self.unsent_replies]
        if self.capture and not self.capture.is_abandoned:
            deadlines.append(self.capture.stall_deadline)
        return min(deadlines, default=math.inf)


@dataclass(frozen=True, kw_only=True)
class Context:
    """The time of an event, and the condition of the resources at that time."""

    now: float
    config: Config
    blocking_error: UnscorableError | None = None  # there is no model, or no open reader
    has_reader_error: bool = False
    heartbeat_age_s: float = 0.0
    has_press_member: bool = True
    has_cameras: bool = True


# Events.


@dataclass(frozen=True)
class TimePassed:
    pass


@dataclass(frozen=True)
class VerifyReceived:
    sender: "Sender"
    request_id: str
    timeout_s: float
    press: bool = False
    level: Level | None = None
    print_options: PrintOptions = PrintOptions()
    is_guided: bool = False


@dataclass(frozen=True)
class BadRequestReceived:
    sender: "Sender"
    request_id: EchoedId
    detail: str


@dataclass(frozen=True)
class CancelReceived:
    sender: "Sender"
    request_id: str


@dataclass(frozen=True)
class ClientDisconnected:
    token: int


@dataclass(frozen=True)
class HintReceived:
    token: int
    hint: str


@dataclass(frozen=True)
class ContactCaptured:
    """The reader has the still views. A press recording or scoring follows."""

    token: int


@dataclass(frozen=True)
class CaptureFinished:
    token: int
    outcome: ScoringOutcome


@dataclass(frozen=True)
class FingerLifted:
    empty_since: float


@dataclass(frozen=True)
class AuditFinished:
    token: int
    error: str | None


@dataclass(frozen=True)
class MaintenanceRequested:
    """A task that may close or open the reader is waiting."""


@dataclass(frozen=True)
class MaintenanceFinished:
    pass


@dataclass(frozen=True)
class StopRequested:
    pass


@dataclass(frozen=True)
class WorkerStopped:
    """No further capture will finish."""


type Event = (
    TimePassed
    | VerifyReceived
    | BadRequestReceived
    | CancelReceived
    | ClientDisconnected
    | HintReceived
    | ContactCaptured
    | CaptureFinished
    | FingerLifted
    | AuditFinished
    | MaintenanceRequested
    | MaintenanceFinished
    | StopRequested
    | WorkerStopped
)

# Effects, which must be executed in order.


@dataclass(frozen=True)
class StartCapture:
    """Capture and score, from frames exposed after `start_time`."""

    job: Job
    start_time: float
    same_finger: bool = False


@dataclass(frozen=True)
class AbortCapture:
    pass


@dataclass(frozen=True)
class StartMaintenance:
    pass


@dataclass(frozen=True)
class RequireLift:
    since: float


@dataclass(frozen=True)
class StoreContact:
    """Store whether a restarted daemon must wait for a lift. It must precede any later capture."""

    is_in_use: bool


@dataclass(frozen=True)
class StoreLockout:
    lockout: Lockout


@dataclass(frozen=True)
class WriteAuditRecord:
    reply: Reply


@dataclass(frozen=True)
class SendGuidance:
    job: Job
    hint: str
    is_captured: bool = False


@dataclass(frozen=True)
class SendVerdict:
    reply: Reply


@dataclass(frozen=True)
class SendCancelReply:
    sender: "Sender"
    request_id: str
    found: bool


type Effect = (
    StartCapture
    | AbortCapture
    | StartMaintenance
    | RequireLift
    | StoreContact
    | StoreLockout
    | WriteAuditRecord
    | SendGuidance
    | SendVerdict
    | SendCancelReply
)
