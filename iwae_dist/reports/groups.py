"""Runs that differ only in their seed, as one row each: the mean, the spread, and paired differences."""

import json
import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iwae_dist.config import abbreviate_home
from iwae_dist.reports.runs import Run
from iwae_dist.tracking.console import list_caveats

GROUP_FOOTNOTE = (
    "A group holds runs that differ only in seed; its NLL is their mean ± standard deviation. A difference is from the "
    "first group with the same test examples, method and k. Its standard error is paired over those "
    "examples, and does not "
    "include the variation between seeds."
)


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]

    @property
    def finished(self) -> list[dict[str, Any]]:
        return [run.results for run in self.runs if run.results]

    def get_test_key(self) -> tuple[Any, ...]:
        """Equal for groups whose scores estimate the same quantity."""
        config, identity = self.runs[0].config, self.runs[0].directory.read_identity()
        binarize = "dynamic" if config.data.binarize == "static" else config.data.binarize  # equal test pixels
        has_index_pixels = binarize == "dynamic" and identity.get("has_public_images", True)
        return (
            identity["data"]["test"],
            binarize,
            has_index_pixels,
            config.model.likelihood,
            replace(config.eval, validation_k=1),
        )

    def read_mean_scores(self) -> np.ndarray | None:
        """Each test example's log-likelihood, averaged over the seeds. Format 1 did not store them."""
        paths = [run.directory.scores_file for run in self.runs if run.results]
        return np.mean([np.load(path) for path in paths], 0) if paths and all(path.exists() for path in paths) else None


def group_runs(runs: list[Run]) -> list[Group]:
    """In the order of the settings that differ."""
    members: dict[str, list[Run]] = {}
    for run in runs:
        key = json.dumps(_get_settings(run))
        while any(other.config.seed == run.config.seed for other in members.get(key, [])):  # a copy is no new seed
            key += " "
        members.setdefault(key, []).append(run)
    settings = {key: json.loads(key) for key in members}
    names = [
        name for name in next(iter(settings.values())) if len({str(other[name]) for other in settings.values()}) > 1
    ]
    if "data" in names and any(name.startswith("data.") for name in names):
        names.remove("data")

    def get_sort_key(key: str) -> list[tuple[float, str]]:
        return [
            (value, "") if isinstance(value := settings[key][name], int | float) else (0, str(value)) for name in names
        ]

    groups = []
    for key in sorted(members, key=get_sort_key):
        name = ", ".join(f"{name}={_format_value(settings[key][name])}" for name in names)
        groups.append(Group(name or ("all seeds" if len(members[key]) > 1 else members[key][0].name), members[key]))
    return groups


def _get_settings(run: Run) -> dict[str, Any]:
    identity, settings = run.directory.read_identity(), run.config.get_result_settings()
    del settings["seed"]
    # Data and a user's modules count by content; a prefix of the digest tells them apart in a name.
    data = "+".join(digest[:4] for digest in identity["data"].values())
    return settings | {
        "data": data,
        "model": identity.get("model", "")[:8],
        "init": abbreviate_home(run.config.init or ""),
    }


def _format_value(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)


def summarize_groups(groups: list[Group]) -> list[dict[str, Any]]:
    """A row of plain values for each group. None stands for what cannot be computed."""
    rows, baselines = [], dict[tuple[Any, ...], tuple[Group, float]]()
    for group in groups:
        finished, scores = group.finished, group.read_mean_scores()
        nll = [results["test_nll"] for results in finished]
        mean = statistics.mean(nll) if nll else None
        row = {
            "group": group.name,
            "seeds": len(finished),
            "unfinished": len(group.runs) - len(finished),
            "test_nll_mean": mean,
            "test_nll_std": statistics.stdev(nll) if len(nll) > 1 else None,
            "eval_method": group.runs[0].config.eval.method,
            "eval_k": group.runs[0].config.eval.k,
            "validation_nll_mean": statistics.mean(results["validation_nll"] for results in finished) if nll else None,
            "active_units_mean": statistics.fmean(results["active_units"] for results in finished) if nll else None,
            **dict.fromkeys(["baseline", "difference", "difference_se"]),
            "caveats": "; ".join(dict.fromkeys(caveat for results in finished for caveat in list_caveats(results))),
        }
        if mean is not None:
            baseline, baseline_mean = baselines.setdefault(group.get_test_key(), (group, mean))
            if baseline is not group:
                row |= {"baseline": baseline.name, "difference": mean - baseline_mean}
                if scores is not None and len(scores) > 1 and (other := baseline.read_mean_scores()) is not None:
                    row["difference_se"] = float((scores - other).std(ddof=1)) / math.sqrt(len(scores))
        rows.append(row)
    return rows


def format_group_rows(groups: list[Group]) -> list[dict[str, str]]:
    """The rows of `summarize_groups`, for reading."""

    def format_pair(value: float | None, error: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign}.2f}" + ("" if error is None else f" ± {error:.2f}")

    rows = [
        {
            "Group": row["group"],
            "Seeds": f"{row['seeds']}" + f" of {row['seeds'] + row['unfinished']}" * bool(row["unfinished"]),
            "Test NLL": format_pair(row["test_nll_mean"], row["test_nll_std"]),
            "Method": f"{row['eval_method']}, k={row['eval_k']}",
            "Active units": "" if row["active_units_mean"] is None else f"{row['active_units_mean']:.1f}",
            "Difference": format_pair(row["difference"], row["difference_se"], "+"),
            "From": row["baseline"] or "",
            "Caveats": row["caveats"],
        }
        for row in summarize_groups(groups)
    ]
    return [{heading: cell for heading, cell in row.items() if any(other[heading] for other in rows)} for row in rows]
