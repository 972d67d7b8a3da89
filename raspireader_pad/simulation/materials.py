"""Parameter tables for spoof materials and capture sites. The values are plausible, not measured."""

from dataclasses import dataclass

from raspireader_pad.simulation.fields import Colour


@dataclass(frozen=True, kw_only=True)
class Material:
    """The defaults describe bare skin."""

    colour: Colour = (1.0, 1.0, 1.0)
    opacity: float = 0.0  # 0 shows the finger beneath, 1 hides it
    gloss: float = 0.25
    ridge_depth: float = 1.0  # relative to skin; shallow valleys touch the glass too
    fine_detail: float = 1.0  # the fraction of pore and ridge-edge detail that is reproduced
    roughness: float = 0.0  # standard deviation of the surface noise, in ridge heights
    roughness_scale_mm: float = 0.08
    bubbles_per_mm2: float = 0.0
    bubble_radius_mm: float = 0.13  # median
    ink_density: float = 0.0  # of printed ridges
    halftone_pitch_mm: float = 0.0  # 0 if not printed
    softness: float = 1.0  # deformation under pressure, relative to skin
    deformation_noise: float = 0.05  # low for skin, which is anchored to the bone
    press_blur_mm: float = 0.0  # blur of the ridges at full force


@dataclass(frozen=True, kw_only=True)
class Site:
    """Ambient conditions at a reader, which affect live fingers and spoofs equally."""

    name: str
    light_gain: Colour
    ambient_brightness: float  # of the room behind the finger
    humidity: float  # added to each finger's moisture


SITES = (
    Site(name="office", light_gain=(1.0, 1.0, 1.0), ambient_brightness=0.13, humidity=0.0),
    Site(name="lobby", light_gain=(1.05, 1.01, 0.97), ambient_brightness=0.16, humidity=-0.07),
    Site(name="depot", light_gain=(0.93, 0.97, 1.01), ambient_brightness=0.10, humidity=0.07),
)

SKIN = Material()

MATERIALS: dict[str, Material] = {
    "dragonskin": Material(
        colour=(0.80, 0.82, 0.84),
        opacity=0.10,
        gloss=0.32,
        fine_detail=0.25,
        roughness=0.07,
        bubbles_per_mm2=0.35,
        softness=0.55,
        deformation_noise=0.35,
    ),
    "ecoflex": Material(
        colour=(0.80, 0.82, 0.86),
        opacity=0.06,
        gloss=0.30,
        fine_detail=0.30,
        roughness=0.05,
        bubbles_per_mm2=0.25,
        softness=1.5,
        deformation_noise=0.45,
        press_blur_mm=0.03,
    ),
    "gelatin": Material(
        colour=(0.28, 0.62, 0.80),
        opacity=0.40,
        gloss=0.55,
        ridge_depth=0.75,
        fine_detail=0.12,
        bubbles_per_mm2=0.6,
        bubble_radius_mm=0.16,
        softness=2.2,
        deformation_noise=0.8,
        press_blur_mm=0.08,
    ),
    "monster_latex": Material(
        colour=(0.42, 0.68, 0.80),
        opacity=0.60,
        gloss=0.35,
        ridge_depth=0.9,
        fine_detail=0.25,
        roughness=0.16,
        roughness_scale_mm=0.2,
        bubbles_per_mm2=0.3,
        softness=0.5,
        deformation_noise=0.4,
    ),
    "crayola_magic": Material(
        colour=(0.25, 0.25, 0.88),
        opacity=1.0,
        gloss=0.03,
        ridge_depth=0.7,
        fine_detail=0.05,
        roughness=0.45,
        softness=1.9,
        deformation_noise=0.6,
        press_blur_mm=0.11,
    ),
    "pigmented_ecoflex": Material(
        colour=(0.50, 0.57, 0.78),
        opacity=0.90,
        gloss=0.32,
        fine_detail=0.30,
        roughness=0.08,
        bubbles_per_mm2=0.3,
        softness=1.45,
        deformation_noise=0.45,
        press_blur_mm=0.03,
    ),
    "playdoh": Material(
        colour=(0.25, 0.72, 0.28),
        opacity=1.0,
        gloss=0.08,
        ridge_depth=0.6,
        fine_detail=0.05,
        roughness=0.3,
        roughness_scale_mm=0.17,
        softness=2.4,
        deformation_noise=0.7,
        press_blur_mm=0.14,
    ),
    "woodglue": Material(
        colour=(0.40, 0.72, 0.84),
        opacity=0.55,
        gloss=0.5,
        ridge_depth=0.85,
        fine_detail=0.35,
        roughness=0.1,
        roughness_scale_mm=0.06,
        bubbles_per_mm2=1.1,
        bubble_radius_mm=0.11,
        softness=0.15,
        deformation_noise=0.15,
    ),
    "body_latex": Material(
        colour=(0.62, 0.74, 0.86),
        opacity=0.14,
        gloss=0.28,
        ridge_depth=0.95,
        fine_detail=0.22,
        roughness=0.12,
        roughness_scale_mm=0.22,
        bubbles_per_mm2=0.2,
        softness=0.65,
        deformation_noise=0.45,
    ),
    "paper": Material(
        colour=(0.90, 0.90, 0.89),
        opacity=1.0,
        gloss=0.02,
        ridge_depth=0.5,
        fine_detail=0.15,
        roughness=0.35,
        roughness_scale_mm=0.06,
        ink_density=0.6,
        halftone_pitch_mm=0.17,
        softness=0.1,
        deformation_noise=0.1,
    ),
    "transparency": Material(
        colour=(0.85, 0.83, 0.80),
        opacity=0.15,
        gloss=0.9,
        ridge_depth=0.55,
        fine_detail=0.15,
        roughness=0.1,
        ink_density=0.7,
        halftone_pitch_mm=0.14,
        softness=0.05,
        deformation_noise=0.1,
    ),
    "gold_finger": Material(
        colour=(0.16, 0.58, 0.78),
        opacity=1.0,
        gloss=1.0,
        ridge_depth=1.1,
        fine_detail=0.2,
        roughness=0.22,
        roughness_scale_mm=0.06,
        softness=0.1,
        deformation_noise=0.1,
    ),
}


def get_site(subject: int) -> Site:
    return SITES[subject % len(SITES)]
