"""The comparison as a W&B Report."""

import wandb_workspaces.reports.v2 as wr

from iwae_dist.checkpointing.run_directory import IMAGE_NAMES
from iwae_dist.errors import UserError, format_error
from iwae_dist.reports.groups import GROUP_FOOTNOTE, Group, format_group_rows
from iwae_dist.reports.runs import CURVES, FOOTNOTE
from iwae_dist.reports.tables import format_markdown_table
from iwae_dist.tracking.wandb_run import sync_directory


def publish_report(groups: list[Group], timeout: float) -> str:
    """Sync the runs, save the report in the first one's project, and return its address."""
    run_ids: dict[tuple[str, str, str], list[str]] = {}  # by entity, project and group
    for group in groups:
        for run in group.runs:
            entity, project, run_id = sync_directory(run.directory, timeout).split("/")
            run_ids.setdefault((entity, project, group.name.encode(errors="replace").decode()), []).append(run_id)
    run_rows = [run.format_row() for group in groups for run in group.runs]
    tables = [(format_group_rows(groups), GROUP_FOOTNOTE)] * (len(run_rows) > 1) + [(run_rows, FOOTNOTE)]
    panels = [
        wr.LinePlot(title="Test NLL against k", x="k", y=["test_nll_at_k"], log_x=True),
        *(wr.LinePlot(title=title, x="epoch", y=[key]) for title, key in CURVES.items()),
        *(wr.MediaBrowser(media_keys=[name]) for name in IMAGE_NAMES),
    ]
    runsets = [
        # All the runs of a set share their objective, so grouping by it draws their mean and range as one line.
        wr.Runset(
            entity=entity, project=project, name=name, filters=f"ID in {ids!r}", groupby=["config.objective.name"]
        )
        for (entity, project, name), ids in run_ids.items()
    ]
    blocks = [block for rows, note in tables for block in (wr.MarkdownBlock(format_markdown_table(rows)), wr.P(note))]
    blocks.append(wr.PanelGrid(runsets=runsets, panels=panels))
    entity, project, _ = next(iter(run_ids))
    try:
        return wr.Report(entity=entity, project=project, title="IWAE runs", blocks=blocks, width="fluid").save().url
    except Exception as error:  # the client raises many unrelated types
        raise UserError(f"cannot publish the report: {format_error(error)}") from error
