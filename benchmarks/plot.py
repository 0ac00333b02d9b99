"""Draw the ratios that `benchmarks.engine --json` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.results.read_text())
    rows = report["results"][::-1]
    names, ratios = [row["case"] for row in rows], [min(row["ratios"].values()) for row in rows]
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Speed against the faster of ONNX Runtime and OpenVINO")
    colours = ["#2b7a78" if ratio >= row["target"] else "#d08c3c" for ratio, row in zip(ratios, rows)]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter([row["target"] for row in rows], names, marker="|", color="black", label="target")
    for ratio, row in zip(ratios, rows):
        axes.text(1.04 * max(ratio, row["target"]), row["case"], f"{ratio:.2f}x", va="center", fontsize=8)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=8)
    axes.margins(y=0.01)
    axes.set_title("{cpu}, {threads} threads".format(**report["environment"]), fontsize=10)
    axes.legend(loc="upper right")
    figure.savefig(arguments.image, dpi=100)


if __name__ == "__main__":
    main()
