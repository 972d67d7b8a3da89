"""A reader that generates an infinite sequence of simulated live and spoof presentations."""

import random
from collections.abc import Iterator
from itertools import count

from raspireader_pad.presentation import Presentation
from raspireader_pad.profile import Profile
from raspireader_pad.readers.base import CaptureRequest, VirtualReader
from raspireader_pad.simulation import MATERIALS, simulate

# The demo model is trained on lower seeds, so these fingers are not in its training data.
SEED = 1000


def generate_materials() -> Iterator[str | None]:
    """Yield the reader's sequence of materials, alternating between None (live) and a spoof material."""
    rng = random.Random(SEED)
    while True:
        for material in rng.sample(sorted(MATERIALS), len(MATERIALS)):
            yield from (None, material)


class SimulatedReader(VirtualReader):
    name = "simulated"

    def __init__(self, profile: Profile, delay_s: float = 0.0) -> None:
        super().__init__(delay_s)
        self._profile = profile
        self._fingers = zip(count(), generate_materials())
        self._current_finger: tuple[int, str | None] | None = None

    def _produce_presentation(self, request: CaptureRequest) -> Presentation:
        if not (request.same_finger and self._current_finger):
            self._current_finger = next(self._fingers)
        subject, material = self._current_finger
        return simulate(SEED, subject=subject, material=material, profile=self._profile, press=request.press)
