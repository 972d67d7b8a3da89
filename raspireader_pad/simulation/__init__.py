"""Synthetic fingers and spoofs for integration tests and the demo. They do not measure real accuracy."""

from raspireader_pad.simulation.contact import PRESS_DURATION_S, press_force
from raspireader_pad.simulation.dataset import PresentationSpec, dataset_plan, write_dataset
from raspireader_pad.simulation.materials import MATERIALS, SITES, Material, Site
from raspireader_pad.simulation.presentations import Touch, simulate, touch

__all__ = [
    "MATERIALS",
    "PRESS_DURATION_S",
    "SITES",
    "Material",
    "PresentationSpec",
    "Site",
    "Touch",
    "dataset_plan",
    "press_force",
    "simulate",
    "touch",
    "write_dataset",
]
