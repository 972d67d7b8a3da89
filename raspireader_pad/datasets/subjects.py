"""Infer each presentation's subject and material from the paths of a whole dataset."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raspireader_pad.datasets.metadata import normalize_name
from raspireader_pad.datasets.names import NameParser, NameSubject, is_material_name
from raspireader_pad.errors import ConfigError
from raspireader_pad.presentation import Label

# This many one-word names without a repetition are serial codes rather than people.
_MIN_SERIAL_NAME_COUNT = 10


@dataclass(frozen=True)
class DatasetPath:
    """A presentation's path within its dataset, split at the nearest label directory."""

    text: str
    name: str  # without a file's suffix
    label: Label | None
    outer_directories: tuple[str, ...]  # above the label directory
    inner_directories: tuple[str, ...]  # below it, or all directories if there is none


class InferredFields(NamedTuple):
    subject: str | None
    material: str | None
    source: str  # of the subject, for messages


def compile_subject_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ConfigError(f"the subject pattern {pattern!r} is not a regular expression: {error}") from None


def infer_fields(paths: Sequence[DatasetPath], subject_pattern: str | None = None) -> list[InferredFields]:
    """The subject is None if the path does not identify one, or `subject_pattern` does not match it."""
    parser = NameParser([path.name for path in paths])
    if subject_pattern is None:
        name_subjects = _parse_names(parser, paths)
    else:
        pattern = compile_subject_pattern(subject_pattern)
        name_subjects = [_match_pattern(pattern, path) for path in paths]
    person_directories = _find_spoof_person_directories(parser, paths, name_subjects)
    materials, directory_subjects = [], []
    for path in paths:
        directories, material = list(path.inner_directories), None
        if path.label == "spoof":
            material_index = int(bool(directories) and directories[0] in person_directories)
            material = directories.pop(material_index) if material_index < len(directories) else None
        materials.append(material)
        directory_subjects.append(_parse_directories(parser, [*directories, *path.outer_directories[-1:]]))

    if subject_pattern is not None:
        return [
            InferredFields(named.subject if named else None, material, "the subject pattern")
            for named, material in zip(name_subjects, materials, strict=True)
        ]
    prefer_directories = _are_directories_people(name_subjects, directory_subjects)
    return _unify_numbers(
        [
            InferredFields(named.subject, material, "names")
            if named and not (prefer_directories and directory_subject)
            else InferredFields(directory_subject, material, "directories")
            for named, directory_subject, material in zip(
                name_subjects, directory_subjects, materials, strict=True
            )
        ]
    )


def _parse_names(parser: NameParser, paths: Sequence[DatasetPath]) -> list[NameSubject | None]:
    name_subjects = [
        parser.parse_name(path.name, next(iter(path.inner_directories), None))
        if path.label == "spoof"
        else parser.parse_name(path.name)
        for path in paths
    ]
    parsed = [named for named in name_subjects if named]
    are_fingers = all(re.fullmatch(r"[lr]\d?", named.subject, re.I) for named in parsed)
    are_serial_codes = (
        _MIN_SERIAL_NAME_COUNT <= len(parsed) == len(set(parsed))
        and all(named.is_ambiguous for named in parsed)
        and not any("_" in path.name for path in paths)
    )
    return [None] * len(paths) if are_fingers or are_serial_codes else name_subjects


def _match_pattern(pattern: re.Pattern[str], path: DatasetPath) -> NameSubject | None:
    for text in (path.name, path.text.rpartition("/")[2], path.text):
        if match := pattern.search(text):
            subject = match["subject" if "subject" in pattern.groupindex else min(pattern.groups, 1)]
            return NameSubject(subject, is_ambiguous=False) if subject else None
    return None


def _parse_directories(parser: NameParser, directories: Sequence[str]) -> str | None:
    """The first directory that can be a person is the coarsest grouping."""
    return next(filter(None, map(parser.parse_directory, directories)), None)


def _are_directories_people(
    name_subjects: Sequence[NameSubject | None], directory_subjects: Sequence[str | None]
) -> bool:
    """Whether the names only number each directory's fingers or captures, as in ann/1_1 and bo/1_1."""
    if len(set(filter(None, directory_subjects))) < 2:
        return False
    counts = Counter(
        named
        for named, directory_subject in zip(name_subjects, directory_subjects, strict=True)
        if named and directory_subject
    )
    are_serial_numbers = all(named.subject.isdecimal() and count == 1 for named, count in counts.items())
    return are_serial_numbers or len(counts) == 1 or all(named.is_ambiguous for named in counts)


def _find_spoof_person_directories(
    parser: NameParser, paths: Sequence[DatasetPath], name_subjects: Sequence[NameSubject | None]
) -> set[str]:
    """Return the directories directly below a spoof directory that are people instead of materials."""
    live_names: list[NameSubject | None] = []
    live_directories: list[str | None] = []
    names_by_directory: dict[str, set[str]] = defaultdict(set)
    for path, named in zip(paths, name_subjects, strict=True):
        if path.label != "spoof":
            live_names.append(named)
            live_directories.append(_parse_directories(parser, path.inner_directories))
        elif path.inner_directories and not is_material_name(path.inner_directories[0]):
            names_by_directory[path.inner_directories[0]].update([_get_key(named.subject)] if named else [])
    named_people = {_get_key(named.subject) for named in live_names if named}
    prefer_directories = _are_directories_people(live_names, live_directories)
    directory_people = {
        _get_key(directory)
        for named, directory in zip(live_names, live_directories, strict=True)
        if directory and (prefer_directories or not named)
    }

    def is_person(directory: str) -> bool:
        key, names = _get_key(parser.parse_directory(directory) or ""), names_by_directory[directory]
        is_identifier = bool(directory_people) and not names and any(map(str.isdigit, key))
        return is_identifier or key in directory_people or (key in named_people and names <= {key})

    # One person among the directories shows what the level is, including for people who have only spoofs.
    return set(names_by_directory) if any(map(is_person, names_by_directory)) else set()


def _unify_numbers(inferred: list[InferredFields]) -> list[InferredFields]:
    """Use one spelling for numbers that differ in leading zeros: LivDet 2013 has both 083 and 0083."""
    counts = Counter(fields.subject for fields in inferred if fields.subject and fields.subject.isdecimal())
    spelling_by_key = {_get_key(subject): subject for subject, _ in reversed(counts.most_common())}
    return [
        fields._replace(subject=spelling_by_key.get(_get_key(fields.subject or ""), fields.subject))
        for fields in inferred
    ]


def _get_key(subject: str) -> str:
    return (subject.lstrip("0") or "0") if subject.isdecimal() else normalize_name(subject)
