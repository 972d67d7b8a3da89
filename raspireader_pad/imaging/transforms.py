"""Image primitives: resizing, rectification to platen coordinates, filtering and encoding."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from raspireader_pad.presentation import Image
from raspireader_pad.profile import PLATEN_PPI, Size, ViewGeometry, build_similarity_transform, project_points

Points = NDArray[np.float64]  # x, y in the last axis
RidgeBand = NDArray[np.float32]

# This resolves pores and ridge edges; a higher resolution only adds processing time.
MAX_RECTIFIED_PPI = 1000
_MAX_SOURCE_ROWS_PER_STRIP = 24  # source rows that one output row of a strip may cross
_MIN_STRIP_WIDTH = 32
_REMAP_GRID_STEP = 4  # output pixels
_MAX_CONTRAST_GAIN = 6.0  # a higher gain would amplify the noise of an empty platen to ridge amplitude
_PNG_NO_FILTER_OPTIONS = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE]


@dataclass(frozen=True)
class RectifiedView:
    """An undistorted image of the platen at `ppi`, with its top left corner at the platen point `origin`."""

    image: Image = field(repr=False)
    ppi: float
    origin: tuple[float, float] = (0.0, 0.0)

    def map_platen_points(self, points: Points) -> Points:
        """Convert platen coordinates to pixel coordinates in `image`."""
        return (points - self.origin + 0.5) * (self.ppi / PLATEN_PPI) - 0.5


def get_image_size(image: Image) -> Size:
    """Return (width, height)."""
    return image.shape[1], image.shape[0]


def limit_ppi(ppi: float) -> float:
    """Return the resolution at which a view of `ppi` is rectified."""
    return min(ppi, MAX_RECTIFIED_PPI)


def scale_size(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def resize_image(image: Image, size: Size) -> Image:
    if size == get_image_size(image):
        return image
    # Bilinear sampling skips no pixel down to half size, and two passes are still faster than INTER_AREA.
    if 2 * size[0] < image.shape[1]:
        image = resize_image(image, scale_size(size, 2))
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_LINEAR), np.uint8)


def convert_to_grey(image: Image) -> Image:
    return image if image.ndim == 2 else np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8)


def rectify_view(
    image: Image,
    geometry: ViewGeometry,
    ppi: float,
    platen_size: Size,
    origin: tuple[float, float] = (0.0, 0.0),
) -> RectifiedView:
    """Warp `image` by its geometry, keeping the area of `platen_size` that starts at `origin`."""
    scale = limit_ppi(ppi) / PLATEN_PPI
    size = scale_size(platen_size, scale)
    if geometry.distortion:
        x_table, y_table = _build_remap_tables(geometry, scale, origin, size)
        warped = np.asarray(cv2.remap(image, x_table, y_table, cv2.INTER_LINEAR), np.uint8)
    else:
        warped = _warp_in_strips(image, _build_platen_to_output(scale, origin) @ geometry.matrix, size)
    return RectifiedView(warped, limit_ppi(ppi), origin)


def build_pixel_grid(size: Size) -> Points:
    """Return the coordinates of every pixel, with shape (height, width, 2)."""
    return np.stack(np.meshgrid(*(np.arange(side, dtype=np.float64) for side in size)), axis=-1)


def _build_platen_to_output(scale: float, origin: tuple[float, float]) -> NDArray[np.float64]:
    return build_similarity_transform(scale, (origin[0] - 0.5, origin[1] - 0.5), (-0.5, -0.5))


@lru_cache(maxsize=6)
def _build_remap_tables(
    geometry: ViewGeometry, scale: float, origin: tuple[float, float], size: Size
) -> NDArray[np.float32]:
    """Return each output pixel's x and y in the frame, so that the image is interpolated only once.

    The mapping is smooth, so it is evaluated on a coarse grid: `origin` varies with the finger.
    """
    step = _REMAP_GRID_STEP
    nodes = build_pixel_grid((size[0] // step + 3, size[1] // step + 3))
    # cv2.resize centres each node on a block of `step` pixels. The first block is outside the output.
    output_points = (nodes - 0.5) * step - 0.5
    platen_points = project_points(np.linalg.inv(_build_platen_to_output(scale, origin)), output_points)
    table = cv2.resize(geometry.map_to_frame(platen_points).astype(np.float32), None, fx=step, fy=step)
    return np.ascontiguousarray(np.moveaxis(table[step:, step:][: size[1], : size[0]], 2, 0), np.float32)


def _warp_in_strips(image: Image, homography: NDArray[np.float64], size: Size) -> Image:
    """Warp in vertical strips, because an output row that crosses many source rows misses the CPU cache."""
    width, height = size
    source_corners = cv2.perspectiveTransform(
        np.array([[(0, 0), (width, 0), (0, height), size]], float), np.linalg.inv(homography)
    )
    rows_crossed = np.abs(source_corners[0, 1::2, 1] - source_corners[0, ::2, 1]).max()
    strip_width = max(
        _MIN_STRIP_WIDTH,
        int(width * _MAX_SOURCE_ROWS_PER_STRIP / max(_MAX_SOURCE_ROWS_PER_STRIP, rows_crossed)),
    )
    warped = np.empty((height, width, *image.shape[2:]), np.uint8)
    for left in range(0, width, strip_width):
        strip = warped[:, left : left + strip_width]
        strip_homography = build_similarity_transform(1, (left, 0), (0, 0)) @ homography
        cv2.warpPerspective(image, strip_homography, get_image_size(strip), strip)
    return warped


def centre_view(image: Image, ppi: float, platen_size: Size) -> RectifiedView:
    """Centre a view that has no geometry on the platen, assuming that it is undistorted."""
    width, height = scale_size(get_image_size(image), PLATEN_PPI / ppi)
    resized = resize_image(image, scale_size(get_image_size(image), limit_ppi(ppi) / ppi))
    origin = (platen_size[0] - width) / 2, (platen_size[1] - height) / 2
    return RectifiedView(resized, limit_ppi(ppi), origin)


def invert_and_stretch(grey_image: Image) -> Image:
    """Invert a camera view and stretch its contrast linearly, giving the dark ridges that matchers expect.

    Histogram equalisation is unsuitable: it amplifies the background noise into texture.
    """
    cumulative_counts = np.bincount(grey_image[::3, ::3].ravel(), minlength=256).cumsum()
    low, high = np.searchsorted(cumulative_counts, cumulative_counts[-1] * np.array([0.02, 0.995]))
    gain = min(_MAX_CONTRAST_GAIN, 255 / max(1, high - low))
    lookup_table = np.clip(255 - (np.arange(256) - low) * gain, 0, 255).round().astype(np.uint8)
    return np.asarray(cv2.LUT(grey_image, lookup_table), np.uint8)


def downsample_image(image: Image) -> Image:
    """Halve the resolution, with a Gaussian anti-aliasing filter."""
    return np.asarray(cv2.pyrDown(image), np.uint8)


def compute_ridge_band(image: Image, kernel_size: tuple[int, int] = (5, 5)) -> RidgeBand:
    """High-pass filter a grey 250 ppi image, which removes the shading and keeps the ridges."""
    levels = image.astype(np.float32)
    return np.asarray(levels - cv2.blur(levels, kernel_size), np.float32)


def compute_centroid(array: MatLike, *, binary: bool = False) -> tuple[float, float] | None:
    """Return the (x, y) centroid of an image or a contour, or None if its mass is zero.

    With `binary`, all non-zero pixels have equal weight.
    """
    moments = cv2.moments(array, binaryImage=binary)
    if not moments["m00"]:
        return None
    return moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]


def build_mosaic(crops: Image) -> Image:
    """Tile crops of shape (count, side, side, channels) in a near-square grid, padded with black."""
    count, side, _, channel_count = crops.shape
    column_count = math.ceil(math.sqrt(count))
    row_count = math.ceil(count / column_count)
    tiles = np.pad(crops, ((0, column_count * row_count - count), (0, 0), (0, 0), (0, 0)))
    grid = tiles.reshape(row_count, column_count, side, side, channel_count)
    return grid.swapaxes(1, 2).reshape(row_count * side, -1, channel_count)


def encode_png(image: Image, compression: int = 1) -> bytes:
    # Selecting a filter for each row dominates the encoding time, and only benefits compression.
    options = [cv2.IMWRITE_PNG_COMPRESSION, compression] + ([] if compression else _PNG_NO_FILTER_OPTIONS)
    return cv2.imencode(".png", image, options)[1].tobytes()
