"""Parse the subject from the name of a presentation or directory."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from raspireader_pad.datasets.metadata import find_label, normalize_name

_FINGER_WORDS = r"(?:(?:left|right|thumb|index|middle|ring|little|pinky|hand|finger)[- ]?)+"
_MATERIAL_WORDS = (
    r"latex|gelatine?|silicone?|(?:liquid)?ecoflex|play-?doh|(?:wood)?glue|bodydouble|modasil|silgum|oomoo"
    r"|rtv|wax|dragonskin"
)
_CONDITION_WORDS = (
    r"train(?:ing)?|test(?:ing)?|validation|eval|session|day|visit|site|set|batch|part|db|sensor"
    r"|reader|camera|plain|flat|roll(?:ed)?|slap|dry|wet|normal|ordinary|pressure|enroll?|auth|data(?:set)?"
)
_IMAGE_WORDS = r"im(?:g|age)?s?|dsc[fn]?|pxl|photo|frame|scan|capture|sample|(?:finger)?print|fp|raw"
_PERSON_WORDS = r"subject|subj|sub|person|participant|volunteer|donor|patient|user|client|id|[psu]"
_SENSOR_WORDS = (
    r"livdet|fvc|biometrika|italdata|cross.?match|green.?bit|digital|sagem|identix|swipe|orcanthus|dermalog"
    r"|hi.?scan"
)
_DATE = r"(?:19|20)\d\d-?(?:0[1-9]|1[0-2])-?(?:0[1-9]|[12]\d|3[01])"
_MAX_FINGER_NUMBER = 10

_ATTRIBUTE_PATTERN = re.compile(
    rf"(?:{_FINGER_WORDS}|{_MATERIAL_WORDS}|{_CONDITION_WORDS}|{_IMAGE_WORDS})[- ]?\d*", re.I
)
_CONTEXT_DIRECTORY_PATTERN = re.compile(
    rf"(?:{_SENSOR_WORDS}).*|.*(?:train|test)(?:ing)?|val|dev|cam\d|{_DATE}|[lr]|\d+s"
    rf"|(?:{_CONDITION_WORDS})s?(?:[-_ \d].*)?",
    re.I,
)
_COPY_SUFFIX_PATTERN = re.compile(r"(?:\s*\(\d+\)|(?: -)? copy(?: \d+)?)+$", re.I)
_FINGER_SUFFIX_PATTERN = re.compile(
    # The second alternative is LivDet 2013's, as in 031.2TrrLidxBmk.
    rf"[-_ .]+(?:{_FINGER_WORDS}\d*|[lr]\d{{1,2}})(?![^\W_])"
    r"|(?<=\d)(?:\.\d*)?[a-z]*[lr](?:thb|idx|mdl|rng|ltl)",
    re.I,
)
_GENERATED_NAME_PATTERN = re.compile(
    # A kept capture, a UUID or hash, and a time in LivDet 2009's series.
    r"\d{8}T\d{6}Z-\d+-\w+|[\da-f]{8}(?:-?[\da-f]{4}){2,}[\da-f]*|\d+s",
    re.I,
)
_TIMESTAMP_PATTERN = re.compile(
    rf"(?<!\d)(?:{_DATE}[-_T ]?\d\d[-_:.]?\d\d[-_:.]?\d\d(?:[-_.]?\d+)?Z?|\d{{4}}-\d\d-\d\d)(?!\d)"
)


class NameSubject(NamedTuple):
    subject: str
    is_ambiguous: bool  # it could also be a finger or an impression, as in 1_2.png or a.png


class NameParser:
    """Parses one name at a time, using the fields that the dataset's `names` have in common."""

    def __init__(self, names: Sequence[str]) -> None:
        field_lists = [normalize_name(name).split("_") for name in names]
        first_fields = {fields[0] for fields in field_lists}
        self._has_date_prefix = all(re.fullmatch(_DATE, field) for field in first_fields)
        self._has_common_prefix = len(first_fields) == 1 and not min(first_fields).isdecimal()
        first_fields_by_second = defaultdict(set)
        for fields in field_lists:
            if len(fields) > 2:
                first_fields_by_second[fields[1]].add(fields[0])
        # A word that follows most first fields is a finger or a condition, not a surname.
        self._shared_words = {
            word
            for word, preceding in first_fields_by_second.items()
            if len(preceding) > max(1, len(first_fields) / 2)
        }

    def parse_name(self, name: str, material: str | None = None) -> NameSubject | None:
        """Return None if a presentation's `name` has no subject, as in 0001 or IMG_0001."""
        name = _COPY_SUFFIX_PATTERN.sub("", name)
        if _GENERATED_NAME_PATTERN.fullmatch(name):
            return None
        fields, separator, had_finger = _split_fields(name)
        if len(fields) > 2 and (
            self._has_date_prefix or normalize_name(fields[0]) == normalize_name(material or "")
        ):
            del fields[0]
        while fields and _is_attribute(fields[0], allow_number=len(fields) == 1 or had_finger):
            del fields[0]
        if not fields:
            return None
        if len(fields) == 1 and not had_finger:
            return _parse_single_field(fields[0])
        if not had_finger and not (len(fields) == 2 and _is_person_word(fields[0]) and len(fields[0]) > 1):
            del fields[-1]  # the impression
        subject = separator.join(self._select_subject_fields(fields))
        is_ambiguous = len(fields) == 1 and not had_finger and _is_finger_code(subject.lstrip("0") or "0")
        return NameSubject(subject, is_ambiguous)

    def parse_directory(self, name: str) -> str | None:
        """Return None if the directory is named for a split, sensor, session, finger or material."""
        fields, separator, _ = _split_fields(name)
        if not fields or _CONTEXT_DIRECTORY_PATTERN.fullmatch(name) or _is_attribute(fields[0]):
            return None
        if separator != "_":
            return separator.join(fields)
        return separator.join(self._select_subject_fields(fields))

    def _select_subject_fields(self, fields: list[str]) -> list[str]:
        """Return the leading words, or the leading identifier."""
        if len(fields) > 1 and (
            _is_person_word(fields[0])
            or (self._has_common_prefix and not _is_finger_code(fields[1]) and not _is_attribute(fields[1]))
        ):
            return fields[:2]
        for index, field in enumerate(fields[1:], 1):
            if (
                re.search(r"\d", fields[index - 1] + field)
                or _is_attribute(field)
                or _is_finger_code(field)
                or normalize_name(field) in self._shared_words
            ):
                return fields[:index]
        return fields


def is_material_name(name: str) -> bool:
    return bool(re.search(_MATERIAL_WORDS, re.sub(r"[ _]", "", name), re.I))


def _split_fields(name: str) -> tuple[list[str], str, bool]:
    """Return the fields before any finger name, their separator, and whether there was a finger name."""
    name = _TIMESTAMP_PATTERN.sub("", name)
    prefix, *suffixes = _FINGER_SUFFIX_PATTERN.split(name, maxsplit=1)
    separator, pattern = ("_", "_") if "_" in name else ("-", r"[-\s.]")
    fields = [field.strip("-. ") for field in re.split(pattern, prefix)]
    return [field for field in fields if field], separator, bool(suffixes)


def _parse_single_field(field: str) -> NameSubject | None:
    if field.isdecimal():
        return None
    if match := re.match(rf"(?:{_PERSON_WORDS})-?\d+", field, re.I):
        return NameSubject(match[0], is_ambiguous=False)
    match = re.match(r"\d+|\D+", field)
    return NameSubject(match[0], is_ambiguous=True) if match else None


def _is_attribute(field: str, *, allow_number: bool = True) -> bool:
    """Whether `field` is a label, finger, material, condition or a generic word such as img."""
    word = field.rstrip("0123456789")
    if word != field and not allow_number:
        # As the first of several fields, finger3 or sample12 is an identifier, but session2 is not.
        return bool(re.fullmatch(_CONDITION_WORDS, word, re.I))
    return bool(find_label(word) or _ATTRIBUTE_PATTERN.fullmatch(field))


def _is_person_word(field: str) -> bool:
    return bool(re.fullmatch(_PERSON_WORDS, field, re.I))


def _is_finger_code(field: str) -> bool:
    match = re.fullmatch(r"[lrf]?(\d{1,2})|[lr]", field, re.I)
    return match is not None and int(match[1] or 0) <= _MAX_FINGER_NUMBER
