"""Runs as a picture: a panel for each quantity."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_on_torch.curves.parser import LOSS, RATE, Series
from caffe_on_torch.curves.runs import Run
from caffe_on_torch.curves.sheet import format_csv
from caffe_on_torch.errors import CaffeError
from caffe_on_torch.extras import require
from caffe_on_torch.files import StrPath, replacing

log = logging.getLogger(__name__)

MOST_PANELS = 12
FORMATS = ("csv", "png", "svg", "pdf", "jpg", "jpeg", "webp", "eps")
_MARKERS = "osD^vP"
_MOST_MARKERS = 40
_SHORT_TITLE = 13  # characters, which leave room for the last values
_MEANS_IN_A_CURVE = 100
_RANGE_FOR_LOG_SCALE = 50
_STYLE = {
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E4E4E4",
    "legend.frameon": False,
}

# The place of a panel among the others, and its title.
Panel = tuple[int, str]
_LOSSES, _SCORES, _RATES, _ELEMENTS = range(4)


def save(runs: Sequence[Run], path: StrPath) -> None:
    """Write a picture, or CSV, as the file's extension says."""
    kind = Path(path).suffix[1:].lower()
    if kind not in FORMATS:
        raise CaffeError(f"{path}: the name must end in .{', .'.join(FORMATS)}.")
    with replacing(path, CaffeError) as scratch:
        if kind == "csv":
            scratch.write_text(format_csv(runs), encoding="utf-8")
            return
        with require("matplotlib", "plot").rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
            _figure(runs).savefig(scratch, format=kind, dpi=110)


def _panels(run: Run) -> Iterator[tuple[Panel, Series]]:
    """Outputs of one name share a panel. The solver's own, smoother loss stands for a sole one."""
    losses = [series for series in run.curves if series.net == "train" and series.weight]
    is_sole = len(losses) == 1 and losses[0].weight == 1 and LOSS in run.curves
    total = losses[0].name if is_sole else "total loss" if losses else "loss"
    for series in run.curves:
        if series == RATE:
            yield (_RATES, "learning rate"), series
        elif not series.name:
            yield (_LOSSES, total), series
        elif not (is_sole and series.name == total and Series(series.net) in run.curves):
            is_loss = series.weight or series.name in (total, *(loss.name for loss in losses))
            place = _ELEMENTS if series.element else _LOSSES if is_loss else _SCORES
            yield (place, series.title), series


def _figure(runs: Sequence[Run]) -> Any:
    panels: dict[Panel, list[tuple[int, Series]]] = {}
    for number, run in enumerate(runs):
        for panel, series in _panels(run):
            panels.setdefault(panel, []).append((number, series))
    shown = sorted(panels, key=lambda panel: panel[0])
    if len(shown) > MOST_PANELS:
        log.warning(
            f"Plotting {MOST_PANELS} of {len(shown)} quantities. Choose others with --only, or "
            "write CSV, which has them all."
        )
        del shown[MOST_PANELS:]
    nets = sorted({s.net for panel in shown for _, s in panels[panel]} - {"train", "lr"})
    nets.insert(0, "train")

    rows = math.ceil(len(shown) / 3)
    columns = math.ceil(len(shown) / rows)
    size = (max(3.7 * columns, 6), 2.8 * rows + 0.6)
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    first = None
    for position, panel in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, position, sharex=first)
        first = first or axes
        axes.set_title(panel[1], parse_math=False, loc="left", fontweight="bold")
        axes.set_xlabel("iteration" if position > len(shown) - columns else "")
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))
        axes.locator_params("x", nbins=6, integer=True, steps=[1, 2, 5, 10])
        curves = []
        for number, series in panels[panel]:
            net = nets.index(series.net) if series.net in nets else 0
            style = _style(net, f"C{number if len(runs) > 1 else net}")
            curves.append((runs[number].curves[series], style))
        if len(runs) == 1 and len(curves) <= 2 and len(panel[1]) <= _SHORT_TITLE:
            axes.set_title(_last_values(runs[0], panels[panel]), loc="right", fontsize="small")
        _draw(axes, curves, may_be_logarithmic=panel[0] in (_LOSSES, _RATES))
    _add_legend(figure, runs, nets)
    return figure


def _last_values(run: Run, members: list[tuple[int, Series]]) -> str:
    lasts = ((series.net, next(reversed(run.curves[series].values()))) for _, series in members)
    return "last: " + ", ".join(f"{net} {value:.3g}".removeprefix("lr ") for net, value in lasts)


def _style(net: int, colour: str) -> dict[str, Any]:
    """Training is a thin line, and each test net a dashed one with its own marker."""
    if not net:
        return {"color": colour, "linewidth": 1.2}
    marker = _MARKERS[(net - 1) % len(_MARKERS)]
    return {"color": colour, "linewidth": 1.6, "linestyle": "--", "marker": marker, "ms": 4}


def _draw(
    axes: Any, curves: list[tuple[dict[int, float], dict[str, Any]]], may_be_logarithmic: bool
) -> None:
    drawn, broken = [], []
    for curve, style in curves:
        x, y = np.array(list(curve)), np.array(list(curve.values()))
        finite = np.isfinite(y)
        drawn.append(y[finite])
        _draw_line(axes, x, np.where(finite, y, np.nan), style)
        if not finite.all():
            broken.append(x[~finite][0])
            at_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(x[~finite], np.ones(len(x))[~finite], "x", color=style["color"], **at_top)
            axes.update_datalim([(x[-1], 1)], updatey=False)
    if broken:
        axes.set_title(f"x: NaN or inf, first at {min(broken)}", loc="right", fontsize="small")
    values = np.concatenate(drawn)
    is_positive = may_be_logarithmic and len(values) and values.min() > 0
    # By a low value, not the lowest: a rate that falls in a line ends near zero.
    if is_positive and values.max() > _RANGE_FOR_LOG_SCALE * np.quantile(values, 0.1):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")


def _draw_line(axes: Any, x: NDArray[Any], y: NDArray[Any], style: dict[str, Any]) -> None:
    """A long and noisy curve is drawn faintly, under the means of its stretches."""
    steps, stretch = np.diff(y), len(y) // _MEANS_IN_A_CURVE
    if stretch >= 3 and (steps[1:] * steps[:-1] < 0).mean() > 0.3:
        axes.plot(x, y, color=style["color"], linewidth=0.6, alpha=0.25)
        starts = np.arange(0, len(y), stretch)
        x, y = (np.add.reduceat(v, starts) / np.diff([*starts, len(v)]) for v in (x, y))
    alone = {"marker": "."} if np.isfinite(y).sum() == 1 else {}
    marks = {"markevery": math.ceil(len(x) / _MOST_MARKERS), "zorder": 3 + ("marker" in style)}
    axes.plot(x, y, **(alone | style | marks))


def _add_legend(figure: Any, runs: Sequence[Run], nets: list[str]) -> None:
    line, several = require("matplotlib.lines", "plot").Line2D, len(runs) > 1
    entries = [(run.name, {"color": f"C{i}", "linewidth": 4}) for i, run in enumerate(runs)]
    entries = entries if several else []
    entries += [(net, _style(i, "#555555" if several else f"C{i}")) for i, net in enumerate(nets)]
    longest = max(len(label) for label, _ in entries)
    legend = figure.legend(
        [line([], [], **style) for _, style in entries],
        ["-"] * len(entries),  # matplotlib would drop a label that begins with _
        loc="outside lower center",
        ncols=max(int(figure.get_figwidth() / (0.7 + 0.08 * longest)), 1),
    )
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)
