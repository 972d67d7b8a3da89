"""Recipes: the members to train and their hyperparameters, built in or loaded from TOML."""

import math
from pathlib import Path
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, defstruct
from msgspec.structs import asdict, fields

from raspireader_pad.config import read_toml
from raspireader_pad.descriptors.registry import FIXED_LENGTH_DESCRIPTORS
from raspireader_pad.errors import ConfigError
from raspireader_pad.imaging.specs import PAPER_CROP_SIDE

_LayerWidth = Annotated[int, Meta(ge=2, le=128, multiple_of=2)]
_IterationCount = Annotated[int, Meta(ge=1, le=10_000_000)]


class Recipe(Struct, frozen=True, kw_only=True):
    """Training hyperparameters. The fields are the recipe keys in docs/training.md."""

    members: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None  # None: the default kinds
    fusion: Literal["weighted", "mean"] = "weighted"
    keep_all_members: bool = False
    target_bpcer: Annotated[float, Meta(ge=0.0001, le=0.5)] = 0.02
    region_side: Annotated[int, Meta(ge=64, le=512, multiple_of=32)] = 128
    gan_width: _LayerWidth = 4
    vae_width: _LayerWidth = 4
    cnn_width: _LayerWidth = 8
    minutiae: Annotated[int, Meta(ge=1, le=64)] = 8
    batch_size: Annotated[int, Meta(ge=2, le=1024)] = 16
    epochs: _IterationCount = 20
    patch_steps: _IterationCount = 2000
    backbone: Annotated[str, Meta(min_length=1)] = "timm/mobilenetv3_small_100.lamb_in1k"
    backbone_steps: _IterationCount = 900
    press: bool = True  # train a press member, if the data has clips
    press_descriptor: str = "lbptop_u2_1_8_1"

    def __post_init__(self) -> None:
        if self.press_descriptor not in FIXED_LENGTH_DESCRIPTORS:
            raise ConfigError(
                f"press_descriptor is {self.press_descriptor!r}, "
                f"expected one of {', '.join(FIXED_LENGTH_DESCRIPTORS)}"
            )

    def count_steps(self, presentation_count: int) -> int:
        return math.ceil(self.epochs * presentation_count / self.batch_size)


RECIPES = {
    "default": Recipe(),
    "paper": Recipe(
        members=("gan", "minutiae_gan", "vae"),
        fusion="mean",
        keep_all_members=True,
        target_bpcer=0.01,
        region_side=PAPER_CROP_SIDE,
        gan_width=16,
        vae_width=8,
        minutiae=32,
        batch_size=64,
        epochs=25,
    ),
}

# A recipe file names a base recipe and overrides any of its settings.
_RecipeFile = defstruct(
    "_RecipeFile",
    [
        ("base", Literal["default", "paper"], "default"),
        *((field.name, field.type | UnsetType, UNSET) for field in fields(Recipe)),
    ],
)


def load_recipe(name: str) -> Recipe:
    """Return the built-in recipe `name`, or load the TOML file at that path."""
    if name in RECIPES:
        return RECIPES[name]
    if not Path(name).is_file():
        raise ConfigError(f"unknown recipe {name!r}: use {', '.join(RECIPES)}, or a TOML file")
    overrides = {
        key: value for key, value in asdict(read_toml(Path(name), _RecipeFile)).items() if value is not UNSET
    }
    base = RECIPES[overrides.pop("base")]
    return Recipe(**asdict(base) | overrides)
