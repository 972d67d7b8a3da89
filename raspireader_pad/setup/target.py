"""The printable calibration target: a ChArUco board, which is detectable even when partly out of view."""

import io
from functools import cache

import cv2
import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from raspireader_pad.presentation import Image

MM_PER_INCH = 25.4
SQUARES_PER_SIDE = 12
RULER_MM = 100.0

# Every edge is aligned to the dot grid of a 600 dpi printer. A marker cell is 6 dots, or 0.25 mm.
_PRINTER_DPI = 600
_SQUARE_DOTS, _MARKER_DOTS = 48, 36
SQUARE_MM = _SQUARE_DOTS / _PRINTER_DPI * MM_PER_INCH

_PAGE_SIZE_MM = (210, 297)
_TITLE = "RaspiReader geometry target"
_INSTRUCTIONS = (
    "Print at 100% (actual size) on a laser printer, and measure the ruler.",
    "Cut one target out and wet it: dry paper does not show in the FTIR view.",
    "Lay it face down, with the four ticks on the platen's middle lines",
    "and FINGERTIP at the end where the fingertip goes.",
)


@cache
def get_board() -> cv2.aruco.CharucoBoard:
    """Return the board, whose coordinates are in squares from the top left of the printed face."""
    dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_100)
    board_size = (SQUARES_PER_SIDE, SQUARES_PER_SIDE)
    return cv2.aruco.CharucoBoard(board_size, 1.0, _MARKER_DOTS / _SQUARE_DOTS, dictionary)


def render_board_image() -> Image:
    """Render the printed face at one pixel per printer dot."""
    return np.asarray(get_board().generateImage((SQUARES_PER_SIDE * _SQUARE_DOTS,) * 2), np.uint8)


def render_target_pdf() -> bytes:
    """Render an A4 page with a ruler and six targets, because a wet target cannot be reused."""
    page = Pillow.new("1", (_convert_to_dots(_PAGE_SIZE_MM[0]), _convert_to_dots(_PAGE_SIZE_MM[1])), 1)
    canvas = ImageDraw.Draw(page)
    _draw_text(canvas, _TITLE, 105, 30, font_size_mm=5.5)
    for line_number, text in enumerate(_INSTRUCTIONS, start=1):
        _draw_text(canvas, text, 105, 30 + 7 * line_number)
    for tick_mm in range(0, int(RULER_MM) + 1, 10):
        _draw_line(canvas, 55 + tick_mm, 76, 55 + tick_mm, 80)
    _draw_line(canvas, 55, 80, 55 + RULER_MM, 80)
    _draw_text(canvas, f"{RULER_MM:g} mm", 105, 85)
    board_image = Pillow.fromarray(render_board_image()).convert("1")
    half_side_mm = SQUARES_PER_SIDE * SQUARE_MM / 2
    for x in (50, 105, 160):
        for y in (130, 195):
            left = _convert_to_dots(x) - board_image.width // 2
            top = _convert_to_dots(y) - board_image.height // 2
            page.paste(board_image, (left, top))
            for sign in (-1, 1):
                tick_start, tick_end = sign * (half_side_mm + 1), sign * (half_side_mm + 6)
                _draw_line(canvas, x + tick_start, y, x + tick_end, y)
                _draw_line(canvas, x, y + tick_start, x, y + tick_end)
            _draw_text(canvas, "FINGERTIP", x, y - half_side_mm - 9, font_size_mm=3)
            border = [_convert_to_dots(edge_mm) for edge_mm in (x - 19, y - 25, x + 19, y + 19)]
            canvas.rectangle(border, outline=0, width=2)
    document = io.BytesIO()
    page.save(document, "PDF", resolution=_PRINTER_DPI, title=_TITLE)
    return document.getvalue()


def _convert_to_dots(length_mm: float) -> int:
    return round(length_mm / MM_PER_INCH * _PRINTER_DPI)


def _draw_line(canvas: ImageDraw.ImageDraw, *coordinates_mm: float) -> None:
    canvas.line([_convert_to_dots(coordinate) for coordinate in coordinates_mm], fill=0, width=5)


def _draw_text(
    canvas: ImageDraw.ImageDraw, text: str, x_mm: float, y_mm: float, font_size_mm: float = 4
) -> None:
    font = ImageFont.load_default(_convert_to_dots(font_size_mm))
    canvas.text((_convert_to_dots(x_mm), _convert_to_dots(y_mm)), text, fill=0, font=font, anchor="mm")
