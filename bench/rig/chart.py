"""A small line chart as SVG, readable on light and dark pages."""

import math
from html import escape

WIDTH, HEIGHT = 640, 320
LEFT, RIGHT, TOP, BOTTOM = 56, 510, 20, 270
COLOURS = ("#d9622b", "#3f83c9")
INK = "#7d8590"


def line_chart(lines, x_label, y_label):
    """`lines` maps each label to its (x, y) points. Both axes start at 0."""
    xs = sorted({x for points in lines.values() for x, _ in points})
    step = math.ceil(max(y for points in lines.values() for _, y in points) / 5)

    def at(x, y):
        return LEFT + (RIGHT - LEFT) * x / xs[-1], BOTTOM - (BOTTOM - TOP) * y / (5 * step)

    parts = [_text((LEFT + RIGHT) / 2, HEIGHT - 8, x_label)]
    parts.append(f'<g transform="rotate(-90)">{_text(-(TOP + BOTTOM) / 2, 16, y_label)}</g>')
    parts += [_text(at(x, 0)[0], BOTTOM + 20, x) for x in xs]
    for y in range(0, 6 * step, step):
        height = at(0, y)[1]
        parts.append(f'<path d="M{LEFT} {height:.1f}H{RIGHT}" stroke="{INK}" opacity=".3"/>')
        parts.append(_text(LEFT - 12, height + 5, y, "end"))
    for (label, points), colour in zip(lines.items(), COLOURS, strict=True):
        spots = [at(*point) for point in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="3"/>')
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}"/>' for x, y in spots]
        parts.append(_text(RIGHT + 12, spots[-1][1] + 5, label, "start", colour))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="14">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _text(x, y, text, anchor="middle", colour=INK):
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(str(text))}</text>'
