"""The tools' pictures. matplotlib is an optional extra, so it is imported only for a plot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trunkline.tools.files import refuse_overwriting, staged
from trunkline_server.cli.tools.terminal import ToolError, duration

if TYPE_CHECKING:
    from trunkline.tools.profile import Profile
    from trunkline_server.cli.tools.load import Reply

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_OPERATORS = 7
_TIME_SLICES = 20
_CURVE_POINTS = 200


def prepare(path: Path | None, inputs: Sequence[Path]) -> None:
    """Finds out before the work, not after it, that the plot cannot be made."""
    if path is None:
        return
    if path.suffix.lower() not in _SUFFIXES:
        raise ToolError(f"--plot writes {', '.join(_SUFFIXES)} files, not {path.name!r}")
    if find_spec("matplotlib") is None:
        raise ToolError("--plot needs matplotlib: pip install 'trunkline[plots]'")
    refuse_overwriting(path, inputs)


def save(figure: Any, path: Path, inputs: Sequence[Path]) -> None:
    with staged(path, inputs) as file:
        figure.savefig(file, dpi=130)


def _figure(title: str, columns: int, height: float) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((10, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots(1, columns, squeeze=False)[0]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def time_by_operator(name: str, profiles: Mapping[str, "Profile"]) -> Any:
    figure, (axes,) = _figure(f"{name}: time by operator", 1, 2.2 + 0.5 * len(profiles))
    shares = [Counter({cost.name: 100 * cost.share for cost in each.by_operator}) for each in profiles.values()]
    labels = [f"{label}\n{duration(each.seconds)}" for label, each in profiles.items()]
    left = np.zeros(len(shares))
    for operator, _ in sum(shares, Counter[str]()).most_common(_MOST_OPERATORS):
        widths = np.array([share[operator] for share in shares])
        bars = axes.barh(labels, widths, left=left, label=operator)
        axes.bar_label(bars, [f"{width:.0f}" * int(width >= 4) for width in widths], label_type="center", color="white")
        left += widths
    if (left < 99.5).any():
        axes.barh(labels, 100 - left, left=left, label="others", color="lightgrey")
    axes.set(xlim=(0, 100), xlabel="share of a run (%)", ylabel="input shape")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def latency_and_throughput(title: str, groups: Mapping[str, Sequence["Reply"]], began: float, seconds: float) -> Any:
    figure, (tail, timeline) = _figure(title, 2, 4)
    edges = np.linspace(0, seconds, _TIME_SLICES + 1)

    def draw_rate(replies: Sequence["Reply"], **style: Any) -> None:
        timeline.stairs(np.histogram([r.ended - began for r in replies], edges)[0] / edges[1], edges, **style)

    for number, (label, replies) in enumerate(groups.items()):
        if answered := [reply for reply in replies if reply.answered]:
            rarity = np.geomspace(1, max(len(answered), 2), _CURVE_POINTS)
            latencies = np.quantile([reply.seconds * 1e3 for reply in answered], 1 - 1 / rarity)
            tail.plot(rarity, latencies, label=label, color=f"C{number}")
            draw_rate(answered, label=label, color=f"C{number}", baseline=None)
    if unanswered := [reply for replies in groups.values() for reply in replies if not reply.answered]:
        draw_rate(unanswered, label="refused or failed", color="grey", linestyle=":", baseline=None)
    tail.set(xscale="log", yscale="log", xlabel="percentile", ylabel="latency (ms)")
    ticks = {1: "0", 2: "50", 10: "90", 100: "99", 1000: "99.9", 10_000: "99.99"}
    shown = [tick for tick in ticks if tick <= tail.get_xlim()[1]]
    tail.set_xticks(shown, [ticks[tick] for tick in shown])
    tail.set_xticks([], minor=True)
    tail.yaxis.set_major_formatter("{x:g}")
    low, high = tail.get_ylim()
    if high < 1000 * low:
        tail.yaxis.get_major_locator().set_params(subs=(1, 2, 5) if high > 5 * low else range(1, 10))
    tail.yaxis.set_minor_formatter("")
    tail.grid(alpha=0.3)
    timeline.set(xlabel="seconds", ylabel="requests a second", ylim=(0, 1.1 * timeline.get_ylim()[1]))
    figure.legend(*timeline.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure
