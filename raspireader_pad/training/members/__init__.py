"""The registry of member kinds that a recipe can name. A new kind is a module here and a line in `KINDS`."""

from collections.abc import Callable
from difflib import get_close_matches

from raspireader_pad.errors import ConfigError
from raspireader_pad.training.learner import Plan, Setting
from raspireader_pad.training.members import backbone, casts, gan, mobilenet, patches, shapes, texture, vae

KINDS: dict[str, Callable[[Setting], list[Plan]]] = {
    "gan": gan.build_region_plans,
    "minutiae_gan": gan.build_minutiae_plans,
    "vae": vae.build_plans,
    "backbone": backbone.build_plans,
    "patches": patches.build_plans,
    "shapes": shapes.build_plans,
    "casts": casts.build_plans,
    "texture": texture.build_plans,
    "mobilenet": mobilenet.build_plans,
}
_OPTIONAL_KINDS = {"patches", "mobilenet"}  # trained only if a recipe names them


def plan_members(setting: Setting) -> list[Plan]:
    kinds = setting.recipe.members or [kind for kind in KINDS if kind not in _OPTIONAL_KINDS]
    for kind in kinds:
        if kind not in KINDS:
            suggestions = " or ".join(get_close_matches(kind.lower(), KINDS) or KINDS)
            raise ConfigError(f"unknown kind {kind!r} in the recipe's members; use {suggestions}")
    return [plan for kind in dict.fromkeys(kinds) for plan in KINDS[kind](setting)]
