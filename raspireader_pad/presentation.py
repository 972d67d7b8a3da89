"""The data captured from one finger placement: views, press clip and metadata."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from raspireader_pad.profile import Ppi, Profile, View

Image = NDArray[np.uint8]  # grey (height, width), or colour (height, width, 3) in B, G, R order
Label = Literal["live", "spoof"]


class Meta(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Capture metadata: the schema of `meta.json`."""

    label: Label | None = None
    material: str | None = None
    subject: str | None = None
    finger: str | None = None
    site: str | None = None
    sensor: str | None = None
    scenario: Literal["ordinary", "pressure"] | None = None
    ppi: Ppi | None = None
    profile: Profile | None = None
    simulated: bool = False
    frame_times_ms: tuple[float, ...] | None = None  # of a stored clip; loading moves them to the Clip


@dataclass(frozen=True)
class Clip:
    """A press video: greyscale frames with dark ridges, without per-frame contrast normalisation.

    `times_ms` holds increasing exposure timestamps with an arbitrary origin, or is None if unknown.
    """

    frames: NDArray[np.uint8] = field(repr=False)  # (time, height, width)
    times_ms: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Presentation:
    # Excluded from repr, so that no fingerprint is logged.
    views: dict[View, Image] = field(repr=False)
    meta: Meta = field(default_factory=Meta)
    press: Clip | None = None
    tagged_ppi: float | None = None  # from the processed view's file; `meta.ppi` takes precedence

    def copy(self) -> "Presentation":
        """Copy the view arrays. The metadata and the clip are shared."""
        return replace(self, views={view: image.copy() for view, image in self.views.items()})
