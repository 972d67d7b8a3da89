"""The setup page's API. A route returns any value that msgspec encodes as JSON."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated

import msgspec
from flask import Flask, Response, request
from msgspec import Meta, Struct

from raspireader_pad.errors import ConfigError
from raspireader_pad.presentation import Label
from raspireader_pad.profile import View
from raspireader_pad.service.model_installer import ModelChange
from raspireader_pad.setup.collection_plan import CollectionPlan, parse_materials
from raspireader_pad.setup.geometry import compute_platen_size
from raspireader_pad.setup.review import erase_people
from raspireader_pad.setup.web_controller import WebController

type _Handler = Callable[..., object]
type _Router = Callable[[str, str], Callable[[_Handler], None]]


class _ExposureBody(Struct):
    view: View
    exposure_us: int


class _GeometryBody(Struct):
    width_mm: float
    height_mm: float
    ruler_mm: float


class _PlanBody(Struct):
    fingers: int
    impressions: int
    materials: str
    press: bool
    bound: float


class _ActionBody(Struct):
    description: str  # as the page displays it


class _CaptureBody(Struct):
    capture_id: Annotated[str, Meta(min_length=1)]
    description: str = ""


class _TrainingBody(Struct):
    is_pretrained: bool


class _ModelBody(Struct):
    digest: str


class _ReviewBody(Struct):
    pseudonym: str
    label: Label
    material: str


def register_api_routes(app: Flask, controller: WebController) -> None:
    def add_route(method: str, path: str) -> Callable[[_Handler], None]:
        def register_handler(handler: _Handler) -> None:
            @wraps(handler)
            def handle_request(**parameters: str) -> Response:
                return build_json_response(handler(**parameters))

            app.add_url_rule(f"/api/{path}", view_func=handle_request, methods=[method])

        return register_handler

    _register_reader_routes(add_route, controller)
    _register_collection_routes(add_route, controller)
    _register_model_routes(add_route, controller)
    _register_review_routes(add_route, controller)


def parse_body[T](schema: type[T]) -> T:
    try:
        return msgspec.json.decode(request.get_data(), type=schema)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"invalid request body: {error}") from error


def build_json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, mimetype="application/json")


def _register_reader_routes(add_route: _Router, controller: WebController) -> None:
    reader = controller.reader
    add_route("GET", "reader")(controller.describe_reader)
    add_route("POST", "release")(reader.release_cameras)
    add_route("POST", "acquire")(reader.acquire_cameras)

    @add_route("GET", "status")
    def get_status() -> object:
        status = reader.get_status(request.args.get("capture_id"))
        return status | {"training": controller.models.job.get_status()}

    @add_route("GET", "views")
    def get_preview() -> object:
        return reader.get_preview(of_target="target" in request.args)

    @add_route("POST", "exposure")
    def set_exposure() -> None:
        body = parse_body(_ExposureBody)
        with reader.lock_adjustments("Setting the exposure") as session:
            session.set_exposure(body.view, body.exposure_us)

    @add_route("POST", "auto-exposure")
    def adjust_exposure() -> None:
        with reader.lock_adjustments("Finding the exposure") as session:
            session.adjust_exposure()

    @add_route("POST", "focus")
    def adjust_focus() -> None:
        with reader.lock_adjustments("Focusing") as session:
            session.adjust_focus()

    @add_route("POST", "swap")
    def swap_cameras() -> None:
        with reader.lock_adjustments("Swapping the cameras") as session:
            session.swap_cameras()

    @add_route("POST", "geometry")
    def calibrate_geometry() -> None:
        body = parse_body(_GeometryBody)
        with reader.lock_adjustments("Measuring the geometry") as session:
            session.calibrate_geometry(compute_platen_size(body.width_mm, body.height_mm), body.ruler_mm)

    @add_route("POST", "test")
    def run_test_capture() -> object:
        return controller.run_test_capture(parse_body(_CaptureBody).capture_id)

    @add_route("POST", "cancel")
    def cancel_capture() -> None:
        reader.cancel_capture("it was cancelled")


def _register_collection_routes(add_route: _Router, controller: WebController) -> None:
    add_route("GET", "collection")(controller.get_collection_progress)

    @add_route("POST", "plan")
    def set_plan() -> None:
        body = parse_body(_PlanBody)
        overrides = msgspec.structs.asdict(body) | {"materials": parse_materials(body.materials)}
        plan = CollectionPlan().apply_overrides(**overrides)
        with controller.lock_collection() as collection:
            collection.set_plan(plan)

    @add_route("POST", "people")
    def add_person() -> object:
        with controller.lock_collection() as collection:
            return {"pseudonym": collection.add_person()}

    @add_route("POST", "people/<pseudonym>/capture")
    def collect_next_step(pseudonym: str) -> object:
        body = parse_body(_CaptureBody)
        return controller.collect_next_step(pseudonym, body.description, body.capture_id)

    @add_route("POST", "people/<pseudonym>/skip")
    def skip_next_step(pseudonym: str) -> None:
        controller.skip_next_step(pseudonym, parse_body(_ActionBody).description)

    @add_route("POST", "people/<pseudonym>/undo")
    def undo_last_action(pseudonym: str) -> None:
        controller.undo_last_action(pseudonym, parse_body(_ActionBody).description)

    @add_route("DELETE", "people/<pseudonym>")
    def erase_person(pseudonym: str) -> object:
        with controller.lock_collection() as collection:
            exports = erase_people(collection, [collection.resolve_pseudonym(pseudonym)], controller.kept)
        return {"exports": [export.destination for export in exports]}


def _register_model_routes(add_route: _Router, controller: WebController) -> None:
    models = controller.models
    add_route("GET", "models")(models.describe_models)
    add_route("GET", "comparison")(models.compare_on_new_captures)
    add_route("DELETE", "training")(models.job.cancel_training)

    @add_route("POST", "training")
    def start_training() -> None:
        models.start_training(is_pretrained=parse_body(_TrainingBody).is_pretrained)

    @add_route("POST", "install")
    def install_candidate() -> ModelChange:
        return models.install_candidate(parse_body(_ModelBody).digest)

    @add_route("POST", "rollback")
    def roll_back_model() -> ModelChange:
        return models.roll_back_model(parse_body(_ModelBody).digest)


def _register_review_routes(add_route: _Router, controller: WebController) -> None:
    add_route("GET", "kept")(controller.list_unreviewed_captures)
    add_route("GET", "kept/<name>")(controller.explain_kept_capture)

    @add_route("POST", "kept/<name>")
    def add_kept_capture(name: str) -> object:
        body = parse_body(_ReviewBody)
        with controller.lock_collection() as collection:
            person = controller.kept.add_to_collection(
                controller.kept.find_capture(name), collection, body.pseudonym, body.label, body.material
            )
            return {"pseudonym": person, "action": collection.describe_last_action(person)}

    @add_route("DELETE", "kept/<name>")
    def erase_kept_capture(name: str) -> object:
        exports = controller.kept.erase_captures({controller.kept.find_capture(name).name})
        return {"exports": [export.destination for export in exports]}
