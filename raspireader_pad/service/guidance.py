"""Build the guidance message for a reader's hint."""

from raspireader_pad.service.messages import Guidance
from raspireader_pad.service.state import SendGuidance

_PROMPTS_BY_HINT = {
    "place": "Place your finger on the glass",
    "hold_still": "Hold still",
    "move": "Move your finger to the centre",
    "press_harder": "Press harder",
    "lift": "Lift your finger to start again",
}
_CAPTURED_PROMPT = "Done. Lift your finger"


def build_guidance(effect: SendGuidance, reader_id: str) -> Guidance:
    return Guidance(
        id=effect.job.request_id,
        reader_id=reader_id,
        hint=effect.hint,
        finger_present=effect.hint != "place",
        captured=effect.is_captured,
        prompt=_CAPTURED_PROMPT if effect.is_captured else _PROMPTS_BY_HINT[effect.hint],
    )
