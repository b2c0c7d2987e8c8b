"""Redraw the README's plot of NLL against time: `plot.py RUN_DIR...`. Each run replaces the curve of its name."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from iwae_dist.reports.page import COLORS
from iwae_dist.reports.runs import BURDA, Run, read_runs

IMAGE = Path(__file__).parents[1] / "docs/images/nll-against-time.png"
CURVES = IMAGE.with_suffix(".json")  # kept, so that one preset's change does not mean training them all again


def build_curve(run: Run) -> dict:
    """Points are (minutes, NLL)."""
    return {
        "validation": [(round(row["seconds"] / 60, 2), round(row["validation_nll"], 2)) for row in run.history],
        "test": (round(run.results["train_seconds"] / 60, 2), round(run.results["test_nll"], 2)),
    }


def draw_curves(curves: dict[str, dict]) -> Figure:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, points), color in zip(curves.items(), COLORS, strict=False):
        axes.plot(*zip(*points["validation"], strict=True), color=color, linewidth=1, alpha=0.6)
        end = points["test"]
        axes.plot(*end, "o", color=color, label=f"{name}: {end[1]:.2f}")
    axes.legend(loc="upper right")
    for layers, name in [(1, "one layer"), (2, "two layers")]:
        nll = BURDA[layers, 50][1]
        axes.axhline(nll, color="grey", linestyle="dashed", linewidth=0.8)
        axes.text(1.03, nll + 0.15, f"Burda et al., {name}: {nll:.2f}", color="grey", fontsize=8)
    axes.set(xscale="log", xlim=(1, 300), ylim=(77, 94), xlabel="minutes of training", ylabel="NLL, nats")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title("Lines: validation, at a small k. Dots: the test set.", fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    curves = json.loads(CURVES.read_text()) | {run.name: build_curve(run) for run in read_runs(sys.argv[1:])}
    CURVES.write_text(json.dumps(curves, separators=(",", ":")) + "\n")
    draw_curves(curves).savefig(IMAGE, dpi=110)
