"""The terminal interface of `collect`."""

import sys
import time
from collections.abc import Callable

from raspireader_pad.errors import UnscorableError
from raspireader_pad.readers.base import CaptureRequest
from raspireader_pad.setup.base_session import CaptureSession
from raspireader_pad.setup.collection import Collection
from raspireader_pad.setup.collection_plan import CaptureStep
from raspireader_pad.setup.session import CAPTURE_TIMEOUT_S
from raspireader_pad.verdict import Reason

_DEFAULT_NONINTERACTIVE_PERSON_COUNT = 6
_MAX_ATTEMPTS = 3  # per step, before prompting again


class _CollectionStopped(Exception):
    """The operator quit, standard input ended, or the replay reader is exhausted."""


class TerminalCollector:
    """Runs a collection plan, interactively if the reader uses real cameras.

    To prevent mislabelling, the operator confirms each change of finger or material.
    """

    def __init__(
        self, session: CaptureSession, collection: Collection, print_line: Callable[[str], None]
    ) -> None:
        self._session, self._collection, self._print_line = session, collection, print_line
        self._is_interactive = session.reader.is_camera

    def collect_people(self, person: str | None, person_count: int | None) -> None:
        """Complete `person` if given. Otherwise complete everyone, adding people up to `person_count`."""
        collection = self._collection
        if person_count is None and not self._is_interactive:
            person_count = _DEFAULT_NONINTERACTIVE_PERSON_COUNT
        try:
            if person:
                self._collect_person(collection.resolve_pseudonym(person))
                return
            for incomplete_person in filter(collection.list_remaining_steps, collection.people):
                prompt = f"Is {incomplete_person} here, to finish? Enter if so, s to skip, q to stop"
                if self._prompt_choice(prompt, "s") == "":
                    self._collect_person(incomplete_person)
            while person_count is None or len(collection.people) < person_count:
                self._prompt_choice("Enter for a new person who has given consent, q to stop", "")
                new_person = collection.add_person()
                self._print_line(
                    f"Pseudonym {new_person}. Give it to the person: it is the only way to find their prints."
                )
                self._collect_person(new_person)
        except _CollectionStopped:
            return

    def _collect_person(self, person: str) -> None:
        collection = self._collection
        while steps := collection.list_remaining_steps(person):
            description = steps[0].description
            prompt = f"{person}: {description}. Enter to capture, s to skip, u to undo, q to stop"
            choice = self._prompt_choice(prompt, "su")
            if choice == "u":
                action = collection.undo_last_action(person)
                self._print_line(f"  undid {action}" if action else "  there is nothing to undo")
            elif choice == "s":
                collection.skip_steps(person, description)
            else:
                succeeded = all(
                    self._collect_step(person, step) for step in steps if step.description == description
                )
                if not succeeded and not self._is_interactive:  # otherwise this would loop forever
                    collection.skip_steps(person, description)
        if self._is_interactive:
            summary = collection.compute_statistics().format_summary()
            self._print_line(
                " ".join([f"{person} is finished: {collection.get_progress(person)}.", *summary])
            )

    def _collect_step(self, person: str, step: CaptureStep) -> bool:
        """Return whether a capture was saved within `_MAX_ATTEMPTS`."""
        plan = self._collection.plan
        for _ in range(_MAX_ATTEMPTS):
            deadline = time.monotonic() + CAPTURE_TIMEOUT_S
            request = CaptureRequest(deadline=deadline, on_hint=self._print_hint, press=plan.press)
            try:
                self._collection.add_capture(person, step, self._session.capture_step(person, step, request))
            except UnscorableError as error:
                self._print_line(f"  rejected: {error}")
                if error.reason is Reason.REPLAY_FINISHED:
                    raise _CollectionStopped from None
                if self._session.reader.last_error:  # a retry cannot fix a hardware fault
                    break
            else:
                self._print_line(f"  saved {step.description}, {step.impression + 1} of {plan.impressions}")
                return True
        return False

    def _print_hint(self, hint: str) -> None:
        if self._is_interactive:
            self._print_line(f"  {hint.replace('_', ' ')}")

    def _prompt_choice(self, prompt: str, valid_keys: str) -> str:
        """Return one of `valid_keys`, or "" for Enter and in non-interactive mode."""
        while self._is_interactive:
            self._print_line(prompt)
            line = sys.stdin.readline()
            choice = line.strip().lower()
            if not line:
                self._print_line("End of input. Run the same command to resume.")
            if not line or choice == "q":
                raise _CollectionStopped
            if choice in ("", *valid_keys):
                return choice
        return ""
