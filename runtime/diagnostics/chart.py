"""A bar chart of seconds per step. Pillow comes with ComfyUI."""

from collections.abc import Mapping

from PIL import Image, ImageDraw, ImageFont

_WIDTH, _MARGIN, _LABEL_WIDTH, _VALUE_WIDTH, _ROW, _BAR = 900, 24, 210, 190, 34, 22
_PAPER, _INK, _FASTEST, _OTHER = "#ffffff", "#1f2328", "#d9541e", "#a8b0b9"


def bar_chart(groups: Mapping[str, Mapping[str, float]]) -> Image.Image:
    """One group of bars for each title, on a scale of its own. Each bar is set against its group's first."""
    rows = sum(len(bars) + 1.5 for bars in groups.values())
    image = Image.new("RGB", (_WIDTH, int(2 * _MARGIN + (rows - 0.5) * _ROW)), _PAPER)
    draw, font, title_font = ImageDraw.Draw(image), ImageFont.load_default(18), ImageFont.load_default(21)
    left, room = _MARGIN + _LABEL_WIDTH, _WIDTH - 2 * _MARGIN - _LABEL_WIDTH - _VALUE_WIDTH
    middle = _MARGIN + _ROW / 2
    for title, bars in groups.items():
        draw.text((_MARGIN, middle), title, _INK, title_font, anchor="lm")
        baseline, slowest, fastest = next(iter(bars.values())), max(bars.values()), min(bars.values())
        for name, seconds in bars.items():
            middle += _ROW
            right = left + room * seconds / slowest
            draw.text((left - 12, middle), name, _INK, font, anchor="rm")
            draw.rectangle(
                (left, middle - _BAR / 2, right, middle + _BAR / 2), _FASTEST if seconds == fastest else _OTHER
            )
            draw.text((right + 10, middle), f"{seconds:.3g} s  ({baseline / seconds:.2f}x)", _INK, font, anchor="lm")
        middle += 1.5 * _ROW
    return image
