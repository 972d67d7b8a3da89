"""Parse and normalise metadata: labels, materials, names and `meta.json` files."""

import json
import re
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from raspireader_pad.datasets.files import create_unreadable_error, read_file
from raspireader_pad.presentation import Label, Meta
from raspireader_pad.profile import Profile

MAX_META_BYTES = 2**20
TEXT_FIELDS = ("material", "subject", "finger", "site", "sensor")
_LABEL_SYNONYMS: dict[str, Label] = {
    **dict.fromkeys(("live", "alive", "real", "bonafide", "genuine"), "live"),
    **dict.fromkeys(("spoof", "spoofs", "fake", "fakes", "attack", "attacks"), "spoof"),
}

MetaFields = dict[str, Any]  # the subset of Meta's fields that one source specifies


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores letter case, Unicode composition and character width."""
    return unicodedata.normalize("NFKC", name).lower()


def find_label(text: str) -> Label | None:
    """Return the label that `text` is a synonym of. Numbers are not: datasets differ on what 1 means."""
    return _LABEL_SYNONYMS.get(re.sub(r"[\s_-]", "", normalize_name(text)))


def parse_label(text: str) -> Label:
    """Raise ValueError for an unknown label."""
    if label := find_label(text):
        return label
    raise ValueError(
        f"label {text!r} is not recognised; write live (or bona fide, genuine) or spoof (or fake, attack)"
    )


def normalize_material(label: Label | None, text: str | None) -> str | None:
    """Return the canonical spelling, so that Latex and latex are one material. A live finger has none."""
    if label == "live" or text is None:
        return None
    return " ".join(normalize_name(text).split()) or None


def read_meta_file(path: Path) -> MetaFields:
    """Read a `meta.json`. The label is returned unparsed, because scoring does not need a valid one."""
    content = read_file(path, MAX_META_BYTES)
    try:
        return _parse_fields(json.loads(content.decode("utf-8-sig"), object_pairs_hook=_build_json_object))
    except UnicodeDecodeError:
        raise create_unreadable_error(path, "is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise create_unreadable_error(path, f"is invalid: {error}") from None


def convert_fields(fields: MetaFields) -> MetaFields:
    """Convert the values to the types of Meta's fields. Raises msgspec.ValidationError."""
    if isinstance(fields.get("scenario"), str):
        fields = fields | {"scenario": fields["scenario"].lower()}
    meta = msgspec.convert(fields, Meta, strict=False)
    return {name: getattr(meta, name) for name in fields}


def _build_json_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Normalise the keys and reject conflicting duplicates, or a second `simulated` could clear the first."""
    fields: dict[str, object] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if name in fields and fields[name] != value and name in Meta.__struct_fields__:
            raise ValueError(f"key {name!r} appears twice with different values")
        fields[name] = value
    return fields


def _parse_fields(document: object) -> MetaFields:
    if not isinstance(document, dict):
        raise ValueError(f"expected one JSON object, in {{ }}, but got {type(document).__name__}")
    fields: MetaFields = {}
    for name in Meta.__struct_fields__:
        value = document.get(name)
        if isinstance(value, str) or (name in TEXT_FIELDS and type(value) is int):
            value = str(value).strip()
        if value not in (None, ""):
            fields[name] = value
    label, profile = fields.pop("label", None), fields.pop("profile", None)
    fields = convert_fields(fields)
    if label is not None:
        fields["label"] = str(label)
    if profile is not None:
        fields["profile"] = _decode_profile(msgspec.json.encode(profile))
    return fields


# Cached because thousands of presentations have the same profile, and validating it dominates parsing.
@lru_cache(maxsize=16)
def _decode_profile(encoded: bytes) -> Profile:
    try:
        return msgspec.json.decode(encoded, type=Profile, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"in its profile, {error}") from None
