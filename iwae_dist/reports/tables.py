"""The table of groups as CSV, Markdown or LaTeX. In each, the user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable

from iwae_dist.reports.groups import GROUP_FOOTNOTE, Group, format_group_rows, summarize_groups

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}


def render_csv(groups: list[Group]) -> str:
    rows, text = summarize_groups(groups), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:  # a spreadsheet would run text that starts like a formula
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell for cell in row.values()
        )
    return text.getvalue()


def format_markdown_table(rows: list[dict[str, str]]) -> str:
    def format_line(cells: Iterable[str]) -> str:
        texts = (" ".join(cell.encode(errors="replace").decode().split()) for cell in cells)
        return "| " + " | ".join(re.sub(r"[!#$&*:<>@\[-`|~]|(?<=www)\.", r"\\\g<0>", text) for text in texts) + " |"

    return "\n".join(
        [format_line(rows[0]), "|" + " --- |" * len(rows[0]), *(format_line(row.values()) for row in rows)]
    )


def render_markdown(groups: list[Group]) -> str:
    return f"{format_markdown_table(format_group_rows(groups))}\n\n{GROUP_FOOTNOTE}\n"


def render_latex(groups: list[Group]) -> str:
    """A tabular that needs no package, for \\input."""
    rows = format_group_rows(groups)
    heading, *lines = (
        " & ".join(" ".join(cell.split()).translate(str.maketrans(LATEX_ESCAPES)) for cell in cells) + r" \\"
        for cells in [rows[0], *(row.values() for row in rows)]
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join(
        [f"% {GROUP_FOOTNOTE}", begin, r"\hline", heading, r"\hline", *lines, r"\hline", r"\end{tabular}", ""]
    )
