"""The types that `doctor`'s checks share."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct


class CheckResult(Struct, frozen=True):
    """The outcome of one check. Every warning and failure has a `remedy`."""

    status: Literal["ok", "skip", "warn", "fail"]
    detail: str
    remedy: str | None = None


type NamedResult = tuple[str, CheckResult]
type Confirm = Callable[[str], bool]  # shows an instruction, and returns False if the operator skips it
