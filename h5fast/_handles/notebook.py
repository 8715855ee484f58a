"""An array as a notebook shows it: its facts beside a drawing of its chunk grid."""

import html
import math

from h5fast._base import text
from h5fast._hdf5.filters import filter_name
from h5fast._model.description import Shape
from h5fast._stores import Store
from h5fast._stores.vlen_sizes import pointers_in

type _Point = tuple[float, float]

_LONGEST, _SHORTEST, _MARGIN = 140, 18, 24
_SLANT = 0.5
_LEAST_GAP = 4  # between grid lines


def as_html(store: Store) -> str:
    shape, layout = store.shape, store.description.layout
    size = text.size(0 if shape is None else math.prod(shape) * store.dtype.itemsize)
    filters = ", ".join(filter_name(number) for number, _ in layout.filters) or "none"
    facts = {
        "shape": text.sides(shape),
        "type": store.dtype,
        "size": "values of variable length" if pointers_in(store.dtype) else size,
        "chunks": text.sides(layout.chunks) if layout.chunks else f"none ({layout.kind})",
        "filters": "those of its sources" if layout.kind == "virtual" else filters,
    }
    rows = "".join(f"<tr><th>{k}</th><td>{_escaped(v)}</td></tr>" for k, v in facts.items())
    drawing = _drawing(shape, layout.chunks or shape) if shape and 0 not in shape else ""
    return (
        '<div style="display:flex;gap:2em;align-items:center"><table>'
        f"<caption>h5fast.Array {_escaped(store.description.name)}</caption>"
        f"{rows}</table>{drawing}</div>"
    )


def _escaped(value: object) -> str:
    return html.escape(text.printable(value))


def _drawing(shape: Shape, chunks: Shape) -> str:
    """The first axis and the last two, as a box; or fewer, as a rectangle."""
    axes = list(zip(shape, chunks, strict=True))
    deep, tall, wide = [(1, 1), (1, 1), *axes][-3:] if len(axes) < 3 else [axes[0], *axes[-2:]]
    longest = max(deep[0], tall[0], wide[0])
    depth, height, width = (
        max(_LONGEST * math.sqrt(length / longest), _SHORTEST) for length, _ in (deep, tall, wide)
    )
    depth *= _SLANT if len(axes) > 2 else 0
    left, top = _MARGIN, _MARGIN + depth
    right, down, back = (width, 0), (0, height), (depth, -depth)
    parts = [_face((left, top), right, wide, down, tall)]
    labels = [(left + width / 2, top + height + 14, 0, wide[0])]
    if len(axes) > 1:
        labels.append((left - 6, top + height / 2, -90, tall[0]))
    if depth:
        parts.append(_face((left, top), right, wide, back, deep))
        parts.append(_face((left + width, top), down, tall, back, deep))
        labels.append((left + depth / 2 - 5, top - depth / 2 - 5, -45, deep[0]))
    parts += [
        f'<text transform="translate({x:.1f} {y:.1f}) rotate({turn})" text-anchor="middle" '
        f'font-size="11" fill="currentColor" stroke="none">{length}</text>'
        for x, y, turn, length in labels
    ]
    size = f'width="{width + depth + 2 * _MARGIN:.0f}" height="{height + depth + 2 * _MARGIN:.0f}"'
    return f'<svg {size} role="img" stroke="currentColor" stroke-width="0.6">{"".join(parts)}</svg>'


def _face(
    corner: _Point, u: _Point, u_axis: tuple[int, int], v: _Point, v_axis: tuple[int, int]
) -> str:
    def at(s: float, t: float) -> str:
        return ",".join(f"{corner[k] + s * u[k] + t * v[k]:.1f}" for k in (0, 1))

    cuts = [f"M{at(s, 0)}L{at(s, 1)}" for s in _cuts(*u_axis, math.hypot(*u))]
    cuts += [f"M{at(0, t)}L{at(1, t)}" for t in _cuts(*v_axis, math.hypot(*v))]
    outline = " ".join((at(0, 0), at(1, 0), at(1, 1), at(0, 1)))
    return f'<polygon points="{outline}" fill="#4c9be855"/><path d="{"".join(cuts)}"/>'


def _cuts(length: int, side: int, pixels: float) -> list[float]:
    """Where chunks meet, as fractions of the length; thinned out to what can be told apart."""
    step = side * math.ceil(length / side * _LEAST_GAP / pixels)
    return [at / length for at in range(step, length, step)]
