"""The setup page's application logic, independent of HTTP."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raspireader_pad.datasets.storage import load_presentation
from raspireader_pad.errors import ConfigError, ModelError, UnscorableError
from raspireader_pad.presentation import Presentation
from raspireader_pad.setup.collection import INDEX_FILE_NAME, Collection, open_collection
from raspireader_pad.setup.collection_plan import CaptureStep, CollectionPlan
from raspireader_pad.setup.model_controller import ModelController
from raspireader_pad.setup.page_task import PageTask
from raspireader_pad.setup.reader_controller import ReaderController
from raspireader_pad.setup.rendering import JsonObject, encode_data_url, render_verdict
from raspireader_pad.setup.review import KeptCaptures


class WebController:
    """An action names the state that its page displayed, so a stale or repeated request changes nothing."""

    def __init__(
        self,
        reader: ReaderController,
        models: ModelController,
        kept: KeptCaptures,
        collection_directory: Path,
    ) -> None:
        self.reader, self.models, self.kept = reader, models, kept
        self._collection_directory = collection_directory
        self._collection_lock = threading.Lock()

    def describe_reader(self) -> JsonObject:
        try:
            model = self.models.get_detector().model
        except ModelError as error:
            return self.reader.describe_reader() | {"model": None, "model_error": str(error)}
        return self.reader.describe_reader() | {
            "model": model.digest,
            "model_simulated": model.manifest.simulated,
        }

    def run_test_capture(self, capture_id: str) -> JsonObject:
        """Capture, score and explain one presentation. Nothing is stored or published."""
        detector = self.models.get_detector()
        presentation: Presentation | UnscorableError
        try:
            presentation = self.reader.run_capture(
                PageTask("test", capture_id), lambda session, request: session.capture_presentation(request)
            )
        except UnscorableError as error:
            presentation = error
        verdict = render_verdict(detector, presentation, self.models.level)
        return verdict if self.reader.session.reader.is_camera else verdict | {"simulated": True}

    @contextmanager
    def lock_collection(self) -> Iterator[Collection]:
        """Open the collection for one action only, so that `export` and `erase` can run between actions."""
        with (
            self._collection_lock,
            open_collection(self._collection_directory, CollectionPlan()) as collection,
        ):
            yield collection

    def get_collection_progress(self) -> JsonObject:
        """Return the plan and each person's progress, without creating the collection."""
        directory = self._collection_directory
        if not (directory / INDEX_FILE_NAME).exists():
            return {"directory": str(directory), "plan": CollectionPlan(), "people": [], "statistics": []}
        collection = Collection(directory)
        return {
            "directory": str(directory),
            "plan": collection.plan,
            "people": [_describe_person(collection, person) for person in collection.people],
            "statistics": collection.compute_statistics().format_summary(),
        }

    def collect_next_step(self, pseudonym: str, displayed_step: str, capture_id: str) -> JsonObject:
        with self.lock_collection() as collection:
            person, step = _require_next_step(collection, pseudonym, displayed_step)
        self.reader.session.require_ready(collection.plan)
        try:
            presentation = self.reader.run_capture(
                PageTask(step.description, capture_id, press=collection.plan.press),
                lambda session, request: session.capture_step(person, step, request),
            )
            with self.lock_collection() as collection:  # it may have changed during the capture
                collection.add_capture(*_require_next_step(collection, person, displayed_step), presentation)
        except UnscorableError as error:
            return {"rejection": error.detail}
        return {"rejection": None}

    def skip_next_step(self, pseudonym: str, displayed_step: str) -> None:
        with self.lock_collection() as collection:
            person, _ = _require_next_step(collection, pseudonym, displayed_step)
            collection.skip_steps(person, displayed_step)

    def undo_last_action(self, pseudonym: str, displayed_action: str) -> None:
        with self.lock_collection() as collection:
            person = collection.resolve_pseudonym(pseudonym)
            _require_displayed(
                f"last action of {person}", displayed_action, collection.describe_last_action(person)
            )
            collection.undo_last_action(person)

    def list_unreviewed_captures(self) -> JsonObject:
        captures = reversed(self.kept.list_unreviewed(self._collection_directory))
        return {
            "captures": [{"name": item.name, "time": item.time, "verdict": item.verdict} for item in captures]
        }

    def explain_kept_capture(self, name: str) -> JsonObject:
        """Return the views, and the current model's verdict if there is a model."""
        presentation = load_presentation(self.kept.find_capture(name).path)
        detector = self.models.find_detector()
        return {
            "views": {view: encode_data_url(image) for view, image in presentation.views.items()},
            "result": detector and render_verdict(detector, presentation, self.models.level),
        }


def _describe_person(collection: Collection, person: str) -> JsonObject:
    remaining_steps, progress = collection.list_remaining_steps(person), collection.get_progress(person)
    return {
        **progress._asdict(),
        "pseudonym": person,
        "summary": str(progress),
        "next_step": remaining_steps[0].description if remaining_steps else None,
        "last_action": collection.describe_last_action(person),
    }


def _require_next_step(
    collection: Collection, pseudonym: str, displayed_step: str
) -> tuple[str, CaptureStep]:
    person = collection.resolve_pseudonym(pseudonym)
    steps = collection.list_remaining_steps(person)
    _require_displayed(f"next step of {person}", displayed_step, steps[0].description if steps else None)
    return person, steps[0]


def _require_displayed(subject: str, displayed: str, actual: str | None) -> None:
    if displayed != actual:
        raise ConfigError(
            f"the page showed {displayed!r}, but the {subject} is {repr(actual) if actual else 'none'}; "
            "nothing was changed"
        )
