"""The comparison with its charts: one self-contained HTML page, or a PDF."""

import base64
import io
import textwrap
from itertools import batched
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from iwae_dist.reports.groups import GROUP_FOOTNOTE, Group, format_group_rows
from iwae_dist.reports.runs import CURVES, FOOTNOTE, Run

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # safe for colour blindness
LINES = ["solid", "dashed", "dotted"]
CHARTS = {"Test NLL against k (importance)": "nll_by_k", **CURVES}
PDF_PAGE_INCHES, PDF_ROWS_PER_PAGE, PDF_CELL_WIDTH = (11.7, 8.3), 14, 44


def _get_style(index: int) -> tuple[str, Any]:
    return COLORS[index % len(COLORS)], LINES[index // len(COLORS) % len(LINES)]


def _to_data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _get_points(run: Run, key: str) -> dict[int, float | None]:
    if key == "nll_by_k":
        return (
            {int(k): nll for k, nll in run.results[key].items()}
            if run.results and run.config.eval.method == "importance"
            else {}
        )
    return {row["epoch"]: row[key] for row in run.history}


def _draw_chart(axes: Axes, groups: list[Group], key: str) -> None:
    """A line for each run, in its group's style."""
    late_values: list[float] = []
    for index, group in enumerate(groups):
        color, line = _get_style(index)
        for points in (_get_points(run, key) for run in group.runs):
            y = np.array(list(points.values()), float)
            axes.plot(list(points), y, color=color, linestyle=line, linewidth=1.2, marker="." if len(y) < 20 else None)
            late_values += [value for value in y[len(y) // 10 :] if np.isfinite(value)]
    if key in ("validation_nll", "train_bound") and late_values and (spread := max(late_values) - min(late_values)):
        axes.set_ylim(
            min(late_values) - spread / 20, max(late_values) + spread / 20
        )  # the first epochs would flatten the rest
    axes.set(xlabel="k" if key == "nll_by_k" else "epoch")
    if key == "nll_by_k" and late_values:
        axes.set_xscale("log")
        axes.xaxis.set(
            major_formatter="{x:g}", minor_formatter=""
        )  # the default needs math text, which a PDF turns off
    else:
        axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def render_page(groups: list[Group]) -> str:
    charts = {}
    for title, key in CHARTS.items():  # the table's swatches are their legend
        figure, buffer = Figure(figsize=(4.2, 2.8), layout="constrained"), io.BytesIO()
        _draw_chart(figure.subplots(), groups, key)
        figure.savefig(buffer, format="svg")
        charts[title] = _to_data_url("svg+xml", buffer.getvalue())
    images = {
        f"{group.runs[0].name}: {name}": _to_data_url("png", path.read_bytes())
        for group in groups
        for name, path in group.runs[0].directory.image_files.items()
        if path.exists()
    }
    group_rows = [(row, *_get_style(index)) for index, row in enumerate(format_group_rows(groups))]
    run_rows = [(run.format_row(), *_get_style(index)) for index, group in enumerate(groups) for run in group.runs]
    tables = [(group_rows, GROUP_FOOTNOTE)] * (len(run_rows) > 1) + [(run_rows, FOOTNOTE)]
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    return template.render(tables=tables, charts=charts, images=images)


def render_pdf(groups: list[Group]) -> bytes:
    def wrap_text(text: str, width: int = PDF_CELL_WIDTH) -> str:
        return textwrap.fill(text.encode(errors="replace").decode(), width)

    rows, buffer = format_group_rows(groups), io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42}), PdfPages(buffer) as pdf:
        for page_rows in batched(rows, PDF_ROWS_PER_PAGE):
            cells = [list(rows[0]), *([wrap_text(cell) for cell in row.values()] for row in page_rows)]
            heights = [0.6 + max(cell.count("\n") + 1 for cell in line) for line in cells]
            figure = Figure(figsize=(PDF_PAGE_INCHES[0], 0.18 * sum(heights)))
            axes = figure.add_axes((0, 0, 1, 1))
            axes.set_axis_off()
            table = axes.table(cells, cellLoc="left", loc="center", edges="horizontal")
            table.auto_set_font_size(False)
            table.auto_set_column_width(range(len(rows[0])))
            for (row_index, _), cell in table.get_celld().items():
                cell.set_height(heights[row_index] / sum(heights))
                cell.set_text_props(fontweight="normal" if row_index else "bold")
            figure.text(0.5, -0.03, wrap_text(GROUP_FOOTNOTE, 140), fontsize=8, ha="center", va="top")
            pdf.savefig(figure, bbox_inches="tight", pad_inches=0.3)
        figure = Figure(figsize=PDF_PAGE_INCHES, layout="constrained")
        for axes, (title, key) in zip(figure.subplots(2, 3).flat, CHARTS.items(), strict=True):
            _draw_chart(axes, groups, key)
            axes.set_title(title, loc="left")
        handles = [Line2D([], [], color=color, linestyle=line) for color, line in map(_get_style, range(len(groups)))]
        labels = [wrap_text(group.name, 50) for group in groups]
        figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
        pdf.savefig(figure)
    return buffer.getvalue()
