"""Writes docs/layers.md from the registry: `python tools/layer_table.py`."""

import inspect
import re
import sys
from pathlib import Path

from caffe_on_torch.layers import LAYERS, Layer

PAGE = Path(__file__).parent.parent / "docs" / "layers.md"
INTRODUCTION = """\
# Layer types

<!-- Written by tools/layer_table.py from the classes' docstrings. Edit those, and run it. -->

These are the {count} values that `type` can have in a prototxt. Options, defaults and the order of
blobs are Caffe's; [caffe.proto](../caffe_on_torch/proto/caffe.proto) lists the options. Any other
type is an error that names it, until you add it with `cot.register_layer`.
"""


def count(allowed: int | range) -> str:
    if isinstance(allowed, int):
        return str(allowed)
    if allowed.stop == sys.maxsize:
        return f"{allowed.start} or more"
    return f"{allowed[0]} {'or' if len(allowed) == 2 else 'to'} {allowed[-1]}"


def row(name: str, kind: type[Layer]) -> str:
    summary = " ".join((inspect.getdoc(kind) or "").split("\n\n")[0].split())
    summary = re.sub(r"([|*<])", r"\\\1", summary)
    source = f"../{kind.__module__.replace('.', '/')}.py"
    cells = [f"[{name}]({source})", count(kind.num_bottoms), count(kind.num_tops), summary]
    return f"| {' | '.join(cells)} |"


def page() -> str:
    sections: dict[str, list[str]] = {"BVLC Caffe": [], "Forks": []}
    for name in sorted(LAYERS, key=str.lower):
        module = LAYERS[name].__module__
        if module.startswith("caffe_on_torch."):
            sections["Forks" if ".forks" in module else "BVLC Caffe"].append(
                row(name, LAYERS[name])
            )
    lines = [INTRODUCTION.format(count=sum(map(len, sections.values())))]
    for title, rows in sections.items():
        if rows:
            lines += [f"## {title}", "", "| Type | Bottoms | Tops | What it does |"]
            lines += ["|---|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
