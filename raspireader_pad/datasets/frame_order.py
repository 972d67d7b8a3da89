"""Sort the frame files of a clip by the counter or the clock time in their names."""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from raspireader_pad.datasets.files import create_unreadable_error

_DECIMAL_PATTERN = r"(?<![\d.])\d+\.\d+(?![\d.])"
_CLOCK_NAME_PATTERN = re.compile(
    rf"\D*(\d{{6}}|(\d{{4}}|\d\d)([-_:.]\d\d){{2}}|{_DECIMAL_PATTERN})[-_:.T \d]*\D*"
)


def are_frame_names(stems: Sequence[str]) -> bool:
    """Whether `stems` are counters or clock times, as opposed to PERSON_NUMBER names such as 101_1."""
    return all(re.fullmatch(r"\D*\d+", stem) or _CLOCK_NAME_PATTERN.fullmatch(stem) for stem in stems)


def sort_frame_files(directory: Path, files: Sequence[Path]) -> list[Path]:
    """Raise UnscorableError if the names do not determine one order."""
    digits_by_file = {file: re.findall(r"\d+", file.stem) for file in files}
    for file, digit_groups in digits_by_file.items():
        if not digit_groups:
            raise create_unreadable_error(file, "has no frame number in its name")
    last_numbers = {int(digit_groups[-1]): file for file, digit_groups in digits_by_file.items()}
    if not files or len(files) == len(last_numbers) == max(last_numbers) - min(last_numbers) + 1:
        return [last_numbers[number] for number in sorted(last_numbers)]

    _require_one_sequence(directory, files)
    # A clip lasts seconds, so clock times in both of these minutes span midnight.
    minute_by_file = {file: "".join(digit_groups)[:4] for file, digit_groups in digits_by_file.items()}
    spans_midnight = set(minute_by_file.values()) == {"2359", "0000"}
    file_by_key: dict[tuple[bool, tuple[Decimal, ...]], Path] = {}
    for file in files:
        numbers = tuple(map(Decimal, re.findall(rf"{_DECIMAL_PATTERN}|\d+", file.stem)))
        is_next_day = spans_midnight and minute_by_file[file] == "0000"
        if (first_file := file_by_key.setdefault((is_next_day, numbers), file)) != file:
            raise create_unreadable_error(
                directory,
                f"has two frames with the number {' '.join(map(str, numbers))}: "
                f"{first_file.name} and {file.name}",
            )
    return [file_by_key[key] for key in sorted(file_by_key)]


def _require_one_sequence(directory: Path, files: Sequence[Path]) -> None:
    """Reject names such as left_1 and right_1, or cam0_1 and cam1_1."""
    file_by_template = {re.sub(r"\d+(\.\d+)?", "#", file.stem.lower()): file for file in files}
    if len(file_by_template) == 1:
        matches = {file: re.match(r"\D*[^\W\d_]\d(?=\D+\d)", file.stem) for file in files}
        file_by_template = {match[0]: file for file, match in matches.items() if match}
        if len(file_by_template) == len(files):  # the digit is the counter
            return
    if len(file_by_template) > 1:
        first_file, second_file, *_ = file_by_template.values()
        raise create_unreadable_error(
            directory,
            f"has frames of more than one sequence, such as {first_file.name} and {second_file.name}; "
            "keep one sequence, named by a counter or a clock time",
        )
