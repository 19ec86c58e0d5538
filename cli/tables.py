"""Printing reports for people. Nothing is wrapped, cut or read as markup, so grep works."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from rich.cells import cell_len

from caffe_on_torch.plain import printable, shape_text

_HEADINGS = {"flops": "FLOPs", "top_bytes": "blob memory", "parameter_bytes": "weight memory"}
_SENTENCES = {"notes": "Note", "problems": "Problem"}
_MOST_LISTED, _MOST_LABELS, _WIDEST_COLUMN = 4, 20, 44


def lines(report: Mapping[str, Any]) -> Iterator[str]:
    """Its tables, then its single facts, its sentences, and any report within it."""
    facts, after = [], []
    for key, value in report.items():
        if key in _SENTENCES:
            after += [f"{click.style(_SENTENCES[key], bold=True)}: {printable(x)}" for x in value]
        elif isinstance(value, dict):
            after += ["", *lines(value)]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            shown = value[:_MOST_LABELS] if key in ("labels", "images") else value
            yield from _table(shown)
            if len(shown) < len(value):
                yield f"and {len(value) - len(shown):,} more {key}; --json lists them all"
            yield ""
        elif value not in (None, [], "") and key != "complete":
            is_partial = type(value) is int and not report.get("complete", True)
            facts.append((f"{_heading(key)}:", "at least " * is_partial + _cell(key, value)))
    width = max((len(name) for name, _ in facts), default=0)
    yield from (f"{name:<{width}} {text}" for name, text in facts)
    yield from after


def _table(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    columns = []
    for key in rows[0]:
        values = [row[key] for row in rows]
        cells = [_heading(key), *(_cell(key, value) for value in values)]
        # One long name pushes its own row out of line, rather than widening all of them.
        width = max(size for size in map(cell_len, cells) if size <= _WIDEST_COLUMN)
        is_number = any(type(value) in (int, float) for value in values)
        padded = ((cell, " " * (width - cell_len(cell))) for cell in cells)
        columns.append([gap + cell if is_number else cell + gap for cell, gap in padded])
    heading, *body = ("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
    yield click.style(heading, bold=True)
    yield from body


def _heading(key: str) -> str:
    return _HEADINGS.get(key, key.replace("_", " "))


def _cell(key: str, value: Any) -> str:
    match value:
        case None | tuple():
            return shape_text(value)
        case bool():
            return "yes" if value else "no"
        case int() if key.endswith("_bytes"):
            return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))
        case int() if key == "flops":
            return _scaled(value, 1000, ("", "k", "M", "G", "T"))
        case int():
            return str(value) if key in ("label", "seed", "iteration") else f"{value:,}"
        case float():
            return f"{value:.4g}"
        case list():
            more = [f"and {len(value) - _MOST_LISTED} more"] * (len(value) > _MOST_LISTED)
            return ", ".join([_cell(key, item) for item in value[:_MOST_LISTED]] + more)
    return printable(str(value))


def _scaled(value: int, base: int, units: Sequence[str]) -> str:
    power = sum(value >= base**power for power in range(1, len(units)))
    if not power:
        return f"{value} {units[0]}".rstrip() if value else "0"
    return f"{value / base**power:.1f} {units[power]}"
