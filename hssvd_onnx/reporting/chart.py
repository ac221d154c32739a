"""The trade-off curve, as SVG."""

import math
from collections.abc import Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 340, 70, 700, 16, 290
_INK, _GRID, _LINE, _LIMIT = "#768390", "#76839040", "#2f81f7", "#d9822b"
_KEPT = {"flops": "MACs kept", "size": "parameters kept", "latency": "time kept"}
Spot = tuple[float, float]
"""A share that is kept, and the drift as a multiple of its limit."""


def chart(budget: str, line: Sequence[Spot], measured: Sequence[Spot]) -> str:
    """`line` is dashed unless it is `measured`."""
    levels = [math.log10(max(drift, 1e-3)) for _, drift in (*line, (1, 1))]
    low, high = math.floor(min(levels) - 0.05), math.ceil(max(levels) + 0.05)
    widest = max(1, *(share for share, _ in line))

    def at(share: float, drift: float) -> tuple[float, float]:
        height = (math.log10(max(drift, 1e-3)) - low) / (high - low)
        return round(_LEFT + share / widest * (_RIGHT - _LEFT), 1), round(_BOTTOM - height * (_BOTTOM - _TOP), 1)

    parts = []
    for level in range(low, high + 1):
        y, colour = at(0, 10**level)[1], _GRID if level else _LIMIT
        parts += [
            f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="{colour}"/>',
            _text(_LEFT - 8, y + 4, f"{10**level:g}×", "end"),
        ]
    for share in (step / 5 for step in range(6)):
        x = at(share, 1)[0]
        parts += [f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="{_GRID}"/>', _text(x, _BOTTOM + 18, f"{share:.0%}")]
    path, dashes = " ".join("{},{}".format(*at(*spot)) for spot in line), "none" if line == measured else "5 4"
    parts.append(
        f'<polyline points="{path}" fill="none" stroke="{_LINE}" stroke-width="2" stroke-dasharray="{dashes}"/>'
    )
    for share, drift in measured:
        (x, y), title = at(share, drift), f"{share:.0%} kept, at {drift:.2g} times the limit"
        parts.append(f'<circle cx="{x}" cy="{y}" r="5" fill="{_LINE}"><title>{title}</title></circle>')
    parts += [
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, _KEPT[budget]),
        _text(_RIGHT - 6, at(0, 1)[1] - 6, "limit", "end", _LIMIT),
        f'<g transform="translate(16 {(_TOP + _BOTTOM) / 2}) rotate(-90)">{_text(0, 0, "drift over its limit")}</g>',
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" '
        f'aria-label="Drift against {_KEPT[budget]}" font-family="sans-serif" font-size="13">{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = _INK) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'
