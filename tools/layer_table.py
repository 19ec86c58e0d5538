"""Writes docs/layers.md from the registry: `python tools/layer_table.py`."""

import inspect
import re
import sys
from pathlib import Path

from caffe_on_torch.layers import LAYERS
from caffe_on_torch.layers.forks.variants import classes_of
from caffe_on_torch.proto.forks import BVLC_TYPES, FORK_TYPES

PAGE = Path(__file__).parent.parent / "docs" / "layers.md"
INTRODUCTION = """\
# Layer types

<!-- Written by tools/layer_table.py from the classes' docstrings. Edit those, and run it. -->

These are the {count} values that `type` can have in a prototxt. Options, defaults and the order of
blobs are Caffe's; [caffe.proto](../caffe_on_torch/proto/caffe.proto) and
[forks.proto](../caffe_on_torch/proto/forks.proto) list the options. Any other type is an error that
names it, until you [add it](own-layers.md).

"Tested against" says what judged each layer's values. Caffe 1.0 also judged gradients. OpenCV has
none, so for the [forks' layers](forks.md) they come from plain loops written from the formulas.
"Export" says whether the layer goes into [`.onnx`, `.py` and `.pt2` files](export.md).
"""
# tests/layers/test_registry.py checks these against the recorded answers.
BY_CAFFE = BVLC_TYPES.keys() - {"Clip", "Swish"} | {"DepthwiseConvolution"}
BY_OPENCV = {
    *("Axpy", "ConvolutionDepthwise", "DetectionOutput", "Interp", "Normalize", "NormalizeBBox"),
    *("Permute", "PriorBox", "Proposal", "PSROIPooling", "ReLU6", "Reorg", "ROIPooling"),
    *("ShuffleChannel", "Upsample"),
}

_DATA = ("Data", "DenseImageData", "HDF5Data", "ImageData", "MemoryData", "WindowData")
# Why a type has no part in an exported model. tests/export exports every other one.
NOT_EXPORTED = {
    **dict.fromkeys(_DATA, "Becomes an input"),
    **{name: "Left out: it scores" for name, kind in LAYERS.items() if kind.is_loss},
    "Accuracy": "Left out: it scores",
    "BoxAnnotatorOHEM": "Left out: it reads a loss",
    "HDF5Output": "Left out: it has no top",
    "Silence": "Left out: it has no top",
    "Python": "Refused: it computes in NumPy",
}


def count(allowed: int | range) -> str:
    if isinstance(allowed, int):
        return str(allowed)
    if allowed.stop == sys.maxsize:
        return f"{allowed.start} or more"
    return f"{allowed[0]} {'or' if len(allowed) == 2 else 'to'} {allowed[-1]}"


def span(counts: list[int | range]) -> int | range:
    """What any of several layers of one name allows."""
    ranges = [range(n, n + 1) if isinstance(n, int) else n for n in counts]
    whole = range(min(r.start for r in ranges), max(r.stop for r in ranges))
    return whole if len(whole) > 1 else whole.start


def reference(name: str) -> str:
    if name in BY_OPENCV:
        return "OpenCV 4"
    return "Caffe 1.0" if name in BY_CAFFE else "Formulas"


def row(name: str) -> str:
    kind = LAYERS[name]
    summary = " ".join((inspect.getdoc(kind) or "").split("\n\n")[0].split())
    summary = re.sub(r"([|*<])", r"\\\1", summary)
    source = f"../{kind.__module__.replace('.', '/')}.py"
    kinds = classes_of(name) if name in FORK_TYPES else [kind]
    bottoms, tops = span([k.num_bottoms for k in kinds]), span([k.num_tops for k in kinds])
    cells = [f"[{name}]({source})", count(bottoms), count(tops), summary, reference(name)]
    cells.append(NOT_EXPORTED.get(name, "Yes"))
    return f"| {' | '.join(cells)} |"


def page() -> str:
    lines = [INTRODUCTION.format(count=len(BVLC_TYPES) + len(FORK_TYPES))]
    for title, names in (("BVLC Caffe", BVLC_TYPES), ("Forks", FORK_TYPES)):
        lines += [
            f"## {title}",
            "",
            "| Type | Bottoms | Tops | What it does | Tested against | Export |",
        ]
        lines += ["|---|---|---|---|---|---|", *map(row, sorted(names, key=str.lower)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
