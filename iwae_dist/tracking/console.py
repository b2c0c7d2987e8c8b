"""What the user sees: a bar with the time left on a terminal, and a line per epoch in a log file."""

import sys
import threading
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm

from iwae_dist.data.schema import NO_LIKELIHOOD

# tqdm's default is a multiprocessing lock, whose semaphore leaks when the command line ends with os._exit.
tqdm.set_lock(threading.RLock())

LOOSE_BOUND_REMEDIES = {
    "importance": "evaluate with --eval.method adaptive",
    "adaptive": "raise --eval.k, or check it with --eval.method ais",
    "ais": "raise --eval.ais_steps",
}


class Console:
    def __init__(
        self, silent: bool = False, stream: TextIO | None = None, prefix: str = "", shows_progress: bool = True
    ) -> None:
        # Standard output by default: `accelerate launch` pipes standard error, which hides a terminal.
        self.stream = stream or sys.stdout
        self.silent = silent or self.stream is None
        self.prefix, self.shows_progress = prefix, shows_progress
        self.bar: tqdm | None = None

    def log_message(self, text: str) -> None:
        if not self.silent:
            with suppress(OSError):  # a closed pipe or a full log disk is no reason to lose a run
                # With its newline, so that the lines of several ranks do not mix.
                tqdm.write(f"{self.prefix}{text}\n".encode(errors="backslashreplace").decode(), self.stream, end="")
                self.stream.flush()

    def start_bar(self, name: str, initial: int, total: int) -> None:
        self.close()
        if not self.silent and self.shows_progress and self.stream.isatty():
            layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
            self.bar = tqdm(desc=name, initial=initial, total=total, file=self.stream, leave=False, bar_format=layout)

    def advance(self, count: int) -> None:
        if self.bar is not None:
            self.bar.update(count)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None

    def log_epoch(self, row: dict[str, Any], epochs: int) -> None:
        parts = [f"epoch {row['epoch']}/{epochs}"]
        if row["train_bound"] is not None:
            parts.append(f"train bound {row['train_bound']:.2f}")
        parts += [f"validation NLL {row['validation_nll']:.2f}", f"{row['images_per_second']:,.0f} images/s"]
        if row["skipped_steps"]:
            parts.append(f"{row['skipped_steps']} steps skipped so far")
        if self.bar is not None:
            self.bar.set_postfix_str(", ".join(parts))
        elif self.shows_progress:
            self.log_message(", ".join(parts))

    def log_results(self, results: dict[str, Any]) -> None:
        self.close()
        error = "" if results["test_nll_se"] is None else f" +/- {results['test_nll_se']:.2f}"
        constant = f", {count} constant dimensions" if (count := results.get("constant_dimensions")) else ""
        split = results.get("split", "test")
        self.log_message(
            f"{split} {'NLL' if results['is_likelihood'] else 'score'} {results['test_nll']:.2f}{error} nats "
            f"({results['bits_per_dim']:.4f} bits/dim{constant}) at k={results['eval_k']} "
            f"({results.get('eval_method', 'importance')}) on "
            f"{results['test_examples']} examples; {'+'.join(map(str, results['active_units_per_layer']))} active units"
        )
        pareto_k = "" if results.get("pareto_k") is None else f", Pareto k-hat {results['pareto_k']:.2f}"
        self.log_message(f"effective sample size {results['effective_sample_size']:.1f}{pareto_k}")
        if results.get("is_likely_loose"):
            remedy = LOOSE_BOUND_REMEDIES[results["eval_method"]]
            self.log_message(f"note: the bound is likely to be loose, so the true NLL is lower; {remedy}")
        for caveat in list_caveats(results):
            self.log_message(f"note: {caveat}")

    def log_bdmc(self, results: dict[str, Any]) -> None:
        self.close()
        self.log_message(
            f"the true NLL is between {results['nll_lower']:.3f} and {results['nll_upper']:.3f} nats in expectation: "
            f"a bracket of {results['gap']:.3f} +/- {results['gap_se']:.3f}"
        )
        self.log_message(f"{'method':12}{'k':>6}{'NLL':>12}{'above the midpoint':>22}{'seconds':>10}")
        for method, row in results["estimators"].items():
            error = f"{row['error']:.3f} +/- {row['error_se']:.3f}"
            self.log_message(f"{method:12}{row['k']:6}{row['nll']:12.3f}{error:>22}{row['seconds']:10.2f}")
        self.log_message("note: this holds for the model's own samples; on real data, the errors can be larger")


def list_caveats(results: dict[str, Any]) -> list[str]:
    """What a reader must know beside the NLL. The results of format 1 lack most of these keys."""
    caveats, split = [] if results["is_likelihood"] else [NO_LIKELIHOOD], results.get("split", "test")
    if count := results.get("excluded_examples"):
        caveats.append(
            f"the model was trained on this data, so the metric covers its held-out rows alone, without {count} others"
        )
    if split == "validation":
        caveats.append("the validation rows selected the model's epoch")
    if results.get("is_held_out") is False:
        if count := results.get("test_rows_in_training"):
            cause = f"{count} test rows also occur in the training set"
        elif split in ("train", "all"):
            cause = "it covers training rows"
        else:
            cause = "overlap with the training rows of this model or its parent cannot be excluded"
        caveats.append(f"this is not a held-out metric: {cause}")
    if results.get("validation_diverged"):
        caveats.append(
            f"the validation NLL diverged after epoch {results['best_epoch']}, whose weights were kept; "
            "try a lower --optimizer.lr, or fewer --train.epochs"
        )
    return caveats
