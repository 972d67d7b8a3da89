"""Schemas of a model's inputs: views, crops and press clips. They are serialized in the model manifest."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from raspireader_pad.profile import PLATEN_PPI, REFERENCE_PPI, VIEWS, Ppi, Size, View

PressCheck = Literal["pressure", "one_finger", "same_as_still"]
PRESS_CHECKS: tuple[PressCheck, ...] = ("pressure", "one_finger", "same_as_still")

# The one-class paper's region of interest: its side in platen pixels, and the side that it is resized to.
REGION_WINDOW_SIDE = 768 * PLATEN_PPI / REFERENCE_PPI
PAPER_CROP_SIDE = 256


class ViewSpec(Struct, frozen=True, kw_only=True):
    """The format of one view in the training data. Sizes are (shorter side, longer side) in pixels."""

    colour: bool
    ppi: Ppi
    ppi_estimated: bool = False  # from the ridge period, because the data declared no resolution
    min_size: Size = field(name="smallest")
    max_size: Size = field(name="largest")


class CropSpec(Struct, frozen=True, kw_only=True):
    """`count` square crops of `side` pixels, sampled from `view` at `ppi`.

    `placement` centres them on the region of interest, evenly over the contact area, or on minutiae.
    """

    view: View
    placement: Literal["region", "contact", "minutiae"]
    side: Annotated[int, Meta(ge=16, le=512)]
    ppi: Ppi
    count: Annotated[int, Meta(ge=1, le=256)] = 1


class PressSpec(Struct, frozen=True, kw_only=True):
    """The format of the press clips in the training data. Frames are sampled every `step` × `period_ms`."""

    size: Size  # shorter side, longer side
    period_ms: Annotated[float, Meta(gt=0)] | None  # None if the clips had no timestamps
    step: Annotated[int, Meta(ge=1)]
    median_frame_count: Annotated[int, Meta(ge=1)] = field(name="usual_frames")  # after sampling
    checks: tuple[PressCheck, ...]


def build_region_crop_spec(view: View, side: int = PAPER_CROP_SIDE) -> CropSpec:
    """Specify one crop of the whole region of interest, resized to `side` pixels."""
    return CropSpec(view=view, placement="region", side=side, ppi=side / REGION_WINDOW_SIDE * PLATEN_PPI)


def get_channel_count(inputs: Mapping[View, ViewSpec], view: View) -> int:
    return 3 if view in inputs and inputs[view].colour else 1


def list_crop_views(inputs: Mapping[View, ViewSpec]) -> list[View]:
    """List the views that can be cropped: the inputs, and the processed view derived from FTIR."""
    return [view for view in VIEWS if view in inputs or (view == "processed" and "ftir" in inputs)]
