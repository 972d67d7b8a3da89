"""Exponential backoff after repeated spoofs."""

import math
from dataclasses import dataclass

from raspireader_pad.config import LockoutSettings


@dataclass(frozen=True)
class Lockout:
    """`spoof_count` decays by 1 every `forget_after_s`, starting at `end_time`, the end of the last delay.

    A `live` verdict does not reduce it, because an attacker can present their own finger.
    """

    spoof_count: float = 0.0
    end_time: float = -math.inf

    def get_remaining_s(self, now: float, settings: LockoutSettings) -> float:
        return max(0.0, self.end_time - now) if settings.after_spoofs else 0.0

    def add_spoof(self, now: float, settings: LockoutSettings) -> "Lockout":
        if not settings.after_spoofs:
            return Lockout(0.0, now)
        forgotten_count = max(0.0, now - self.end_time) / settings.forget_after_s
        # The count stops where the delay is longest, which bounds the time to recover from an attack.
        max_doublings = max(
            0, math.ceil(math.log2(settings.longest_delay_s) - math.log2(settings.first_delay_s))
        )
        count = min(max(0.0, self.spoof_count - forgotten_count) + 1, settings.after_spoofs + max_doublings)
        doublings = math.ceil(count) - settings.after_spoofs
        if doublings < 0:
            return Lockout(count, now)
        return Lockout(
            count, now + min(math.ldexp(settings.first_delay_s, doublings), settings.longest_delay_s)
        )
