"""The commands that take run directories."""

__lazy_modules__ = ["iwae_dist.reports.page"]

from importlib import import_module

from iwae_dist.atomic_io import check_output_path, write_atomic
from iwae_dist.checkpointing import wandb_client
from iwae_dist.reports.groups import group_runs
from iwae_dist.reports.page import render_page, render_pdf
from iwae_dist.reports.runs import read_runs
from iwae_dist.reports.tables import render_csv, render_latex, render_markdown
from iwae_dist.tracking.wandb_run import sync_directory

TABLE_RENDERERS = {".csv": render_csv, ".md": render_markdown, ".tex": render_latex}


def report(runs: list[str], out: str | None, publish: bool, timeout: int) -> None:
    groups = group_runs(read_runs(runs))
    if out is not None or not publish:
        path = check_output_path("report.html" if out is None else out, ".html", ".htm", ".csv", ".md", ".tex", ".pdf")
        if path.suffix.lower() in TABLE_RENDERERS:
            write_atomic(path, TABLE_RENDERERS[path.suffix.lower()](groups))
        else:
            write_atomic(path, render_pdf(groups) if path.suffix.lower() == ".pdf" else render_page(groups))
        print(path)
    if publish:
        wandb_client.resolve_mode("online")  # names a missing wandb or key before the import below can fail
        print(import_module("iwae_dist.reports.publish").publish_report(groups, timeout))


def sync(runs: list[str], timeout: int) -> None:
    for run in read_runs(runs):
        print(f"{run.directory.path} is in wandb as {sync_directory(run.directory, timeout)}")
