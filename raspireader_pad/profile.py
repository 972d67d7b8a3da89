"""Reader profiles: camera and light settings, and the mapping from each camera's pixels to the platen.

Platen coordinates are pixels of the processed view: 500 ppi, with the origin at the top left.
"""

import re
from typing import Annotated, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from raspireader_pad.distortion import Distortion

View = Literal["direct", "ftir", "processed"]
VIEWS: tuple[View, ...] = ("direct", "ftir", "processed")
PLATEN_PPI = 500
PPI_TOLERANCE = 1.1
REFERENCE_PPI = 1900
REFERENCE_NAME = "raspireader-v1"

Ppi = Annotated[float, Meta(ge=100, le=6000)]
_SideLength = Annotated[int, Meta(ge=16, le=8192)]
Size = tuple[_SideLength, _SideLength]  # width, height
_MatrixRow = tuple[float, float, float]
_Offset = Annotated[int, Meta(ge=0, le=8192)]
_ColourGain = Annotated[float, Meta(gt=0, le=32)]
_Window = tuple[_Offset, _Offset, _SideLength, _SideLength]  # left, top, width, height on the sensor
_Flip = Literal["none", "horizontal", "vertical", "both"]
_Pin = Annotated[int, Meta(ge=0, le=27)]  # a BCM number
_LensPosition = Annotated[float, Meta(ge=0, le=100)]  # dioptres
Arrangement = Literal["simultaneous", "multiplexer"]

_LEGACY_FRAMING_PATTERN = re.compile(
    r"sensor_size (?P<sensor_size>\[[\d, ]+\]), window (?:whole|(?P<window>\[[\d, ]+\])), flip (?P<flip>\w+)"
)


class Framing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The camera settings, other than the frame size, that determine the platen's position in the frame."""

    sensor_size: Size
    window: _Window | None = None
    flip: _Flip = "none"
    lens_position: _LensPosition | None = None  # focusing changes the magnification

    def __str__(self) -> str:
        window = list(self.window) if self.window else "unset"
        lens = "" if self.lens_position is None else f", lens_position {self.lens_position:g}"
        return f"sensor_size {list(self.sensor_size)}, window {window}, flip {self.flip}{lens}"


def _parse_legacy_framing(text: str) -> Framing | None:
    """Convert the text form of `ViewGeometry.framing`, in which an empty string means unknown."""
    if not text:
        return None
    if not (match := _LEGACY_FRAMING_PATTERN.fullmatch(text)):
        raise ValueError(f"framing is {text!r}, expected a table with sensor_size, window and flip")
    try:
        fields = {
            "sensor_size": msgspec.json.decode(match["sensor_size"]),
            "window": msgspec.json.decode(match["window"] or "null"),
            "flip": match["flip"],
        }
        return msgspec.convert(fields, Framing)
    except msgspec.DecodeError as error:
        raise ValueError(f"framing {text!r} is invalid: {error}") from error


class ViewGeometry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A camera view's frame size, and the mapping from its pixels to the platen.

    The homography `to_platen` applies after `distortion` is removed. `map_to_platen` applies both.
    """

    size: Size
    to_platen: tuple[_MatrixRow, _MatrixRow, _MatrixRow]
    # The camera's framing at the time of measurement, or None if unknown. Never a `str` after construction:
    # version 1 files store text, which is converted here so that every decoder migrates it.
    framing: Framing | str | None = None
    distortion: Distortion | None = None

    def __post_init__(self) -> None:
        if isinstance(self.framing, str):
            msgspec.structs.force_setattr(self, "framing", _parse_legacy_framing(self.framing))
        if not np.isfinite(self.matrix).all() or np.linalg.matrix_rank(self.matrix) < 3:
            raise ValueError(f"to_platen is not an invertible homography: {self.to_platen}")

    @property
    def matrix(self) -> NDArray[np.float64]:
        return np.array(self.to_platen, np.float64)

    def map_to_platen(self, frame_points: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.distortion:
            frame_points = self.distortion.undistort_points(frame_points)
        return project_points(self.matrix, frame_points)

    def map_to_frame(self, platen_points: NDArray[np.float64]) -> NDArray[np.float64]:
        points = project_points(np.linalg.inv(self.matrix), platen_points)
        return self.distortion.distort_points(points) if self.distortion else points

    @classmethod
    def from_matrix(
        cls, size: Size, matrix: NDArray[np.float64], distortion: Distortion | None = None
    ) -> Self:
        top, middle, bottom = (matrix / matrix[2, 2]).round(12).tolist()
        return cls(size=size, to_platen=(tuple(top), tuple(middle), tuple(bottom)), distortion=distortion)


class CameraSettings(Struct, frozen=True, kw_only=True):
    """The fixed settings of one view's camera. docs/cameras.md documents each key."""

    id: str
    sensor_size: Size = (1296, 972)
    bit_depth: Annotated[int, Meta(ge=8, le=16)] = 10
    window: _Window | None = None
    size: Size | None = None  # frame size; defaults to sensor_size
    flip: _Flip = "none"
    exposure_us: Annotated[int, Meta(ge=10, le=500_000)] = 10_000
    gain: Annotated[float, Meta(ge=1, le=64)] = 1.0
    colour_gains: tuple[_ColourGain, _ColourGain] = (1.5, 1.5)  # red, blue
    lens_position: _LensPosition | None = None  # of a focus motor; None leaves it at libcamera's default
    multiplexer_levels: tuple[Literal[0, 1], ...] = ()  # of `Profile.multiplexer_pins`, to select this camera

    @property
    def frame_size(self) -> Size:
        return self.size or self.sensor_size

    @property
    def framing(self) -> Framing:
        return Framing(
            sensor_size=self.sensor_size, window=self.window, flip=self.flip, lens_position=self.lens_position
        )


class Processing(Struct, frozen=True, kw_only=True):
    """The enabled stages of the image signal processor that alter texture or depend on the scene.

    The defaults are libcamera's, with which every profile that lacks this table was used.
    """

    denoise: bool = True
    sharpening: bool = True
    adaptive_contrast: bool = True
    adaptive_lens_shading: bool = True

    def list_enabled_stages(self) -> list[str]:
        return [name for name in self.__struct_fields__ if getattr(self, name)]


NO_PROCESSING = Processing(
    denoise=False, sharpening=False, adaptive_contrast=False, adaptive_lens_shading=False
)


class Profile(Struct, frozen=True, kw_only=True):
    """The geometry and hardware settings of one reader.

    `ppi` is the cameras' nominal resolution, and `platen_size` is the size of the processed view. `views` is
    empty until the geometry has been measured. `cameras` is empty in a profile that controls no hardware.
    """

    name: str
    ppi: Ppi
    platen_size: Size
    views: dict[View, ViewGeometry]
    cameras: dict[View, CameraSettings] = {}
    arrangement: Arrangement = "simultaneous"
    frame_rate: Annotated[float, Meta(ge=2, le=120)] = 30.0
    light_pins: tuple[_Pin, ...] = (16, 20, 21)  # active high
    multiplexer_pins: tuple[_Pin, ...] = ()  # empty unless the multiplexer is switched by GPIO alone
    processing: Processing = Processing()
    board_id: str = ""  # set when the geometry is measured; empty in version 1 files

    def __post_init__(self) -> None:
        if "processed" in self.cameras:
            raise ValueError("cameras.processed is invalid: a camera provides the direct or the ftir view")
        camera_ids = [camera.id for camera in self.cameras.values()]
        ports = {
            (normalize_camera_id(camera.id), camera.multiplexer_levels) for camera in self.cameras.values()
        }
        if len(ports) < len(camera_ids):
            alternative = " or different multiplexer_levels" if self.multiplexer_pins else ""
            raise ValueError(
                f"cameras has duplicate ids {camera_ids}; each view needs a separate camera{alternative}"
            )
        if len(set(self.light_pins)) < len(self.light_pins):
            raise ValueError(f"light_pins has duplicate pins: {list(self.light_pins)}")
        self._validate_multiplexer()

    def _validate_multiplexer(self) -> None:
        pins = list(self.multiplexer_pins)
        if pins and self.arrangement != "multiplexer":
            raise ValueError(f'multiplexer_pins requires arrangement "multiplexer", not "{self.arrangement}"')
        if len(set(pins) - set(self.light_pins)) < len(pins):
            raise ValueError(
                f"multiplexer_pins {pins} has duplicate pins, or shares one with"
                f" light_pins {list(self.light_pins)}"
            )
        for view, camera in self.cameras.items():
            if len(camera.multiplexer_levels) != len(pins):
                raise ValueError(
                    f"cameras.{view}.multiplexer_levels is {list(camera.multiplexer_levels)},"
                    f" expected one level for each of multiplexer_pins {pins}"
                )


def normalize_camera_id(camera_id: str) -> str:
    """Return the part of a libcamera id that names the socket. System updates change a Pi 5's PCIe prefix."""
    return camera_id[max(0, camera_id.find("/rp1/")) :]


def normalize_cameras(profile: Profile) -> dict[View, CameraSettings]:
    """Return `profile.cameras` with normalized ids, for comparison with another profile's."""
    return {
        view: msgspec.structs.replace(camera, id=normalize_camera_id(camera.id))
        for view, camera in profile.cameras.items()
    }


def describe_processing_difference(expected: Profile, actual: Profile) -> str | None:
    """Return the keys of `processing` in which `actual` differs from `expected`, or None if there are none.

    A profile without cameras says nothing about an image signal processor, so it differs from no other.
    """
    if not (expected.cameras and actual.cameras):
        return None
    expected_stages = msgspec.structs.asdict(expected.processing)
    differences = [
        f"processing.{name} is {str(is_enabled).lower()}, expected {str(not is_enabled).lower()}"
        for name, is_enabled in msgspec.structs.asdict(actual.processing).items()
        if is_enabled != expected_stages[name]
    ]
    return "; ".join(differences) or None


def compute_registration_shift(first: ViewGeometry, second: ViewGeometry, platen_size: Size) -> float:
    """Return the largest difference between two geometries along either axis, in platen pixels."""
    grid = np.stack(np.meshgrid(*(np.linspace(0, side, 9) for side in platen_size)), axis=-1)
    return float(np.abs(second.map_to_platen(first.map_to_frame(grid)) - grid).max())


def is_same_resolution(ppi: float, expected_ppi: float, tolerance: float = PPI_TOLERANCE) -> bool:
    return expected_ppi / tolerance <= ppi <= expected_ppi * tolerance


def build_similarity_transform(
    scale: float, source: tuple[float, float], target: tuple[float, float]
) -> NDArray[np.float64]:
    """Return the homography that scales by `scale` and maps the point `source` to `target`."""
    return np.array(
        [[scale, 0, target[0] - scale * source[0]], [0, scale, target[1] - scale * source[1]], [0, 0, 1]]
    )


def project_points(homography: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Apply `homography` to an array of any shape with (x, y) in its last axis."""
    import cv2

    projected = cv2.perspectiveTransform(np.asarray(points, np.float64).reshape(1, -1, 2), homography)
    return np.asarray(projected, np.float64).reshape(np.shape(points))


def compute_centre(size: Size) -> tuple[float, float]:
    return (size[0] - 1) / 2, (size[1] - 1) / 2


_REFERENCE_PLATEN_SIZE = (290, 267)
_REFERENCE_DIRECT_SIZE = (1290, 1944)
_REFERENCE_FTIR_SIZE = (1450, 1944)
# The platen's corners in the cropped FTIR frame, clockwise from top left.
_REFERENCE_CORNERS = ((139.5, 191.5), (1354.0, 7.0), (1295.5, 1918.5), (83.5, 1639.0))


def reference_profile(ppi: float = REFERENCE_PPI) -> Profile:
    """Return the geometry of the original RaspiReader, scaled to a camera resolution of `ppi`.

    Its authors publish no mapping for the direct view, so it is assumed to be centred on the platen.
    """
    scale = ppi / REFERENCE_PPI
    direct_size, ftir_size = (
        (round(width * scale), round(height * scale))
        for width, height in (_REFERENCE_DIRECT_SIZE, _REFERENCE_FTIR_SIZE)
    )
    right, bottom = (side - 1 for side in _REFERENCE_PLATEN_SIZE)
    ftir_to_platen = _compute_homography(
        np.array(_REFERENCE_CORNERS) * scale, np.array([(0, 0), (right, 0), (right, bottom), (0, bottom)])
    )
    direct_to_platen = build_similarity_transform(
        PLATEN_PPI / ppi, compute_centre(direct_size), compute_centre(_REFERENCE_PLATEN_SIZE)
    )
    return Profile(
        name=REFERENCE_NAME,
        ppi=float(ppi),
        platen_size=_REFERENCE_PLATEN_SIZE,
        views={
            "direct": ViewGeometry.from_matrix(direct_size, direct_to_platen),
            "ftir": ViewGeometry.from_matrix(ftir_size, ftir_to_platen),
        },
    )


def _compute_homography(source: NDArray[np.float64], target: NDArray[np.float64]) -> NDArray[np.float64]:
    import cv2

    return np.asarray(
        cv2.getPerspectiveTransform(source.astype(np.float32), target.astype(np.float32)), float
    )
