"""Kill runs at random moments, continue them, and compare each with an unbroken run, bit for bit."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import psutil

from iwae_dist.checkpointing.checkpoint import read_checkpoint

OPTIONS = {"model.widths": 32, "train.epochs": 40, "train.batch_size": 50, "eval.k": 100_000}
OPTIONS |= {"checkpoint.every_seconds": 0, "optimizer.schedule": "linear", "objective.name": "dreg"}


def start_job(directory: Path, ranks: int) -> psutil.Popen:
    """Returns once the run has printed its first line."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    args = [
        *(launch if ranks > 1 else []),
        "-m",
        "iwae_dist",
        *common.build_train_args(directory, common.make_digits(3000), OPTIONS),
    ]
    job = psutil.Popen([sys.executable, *args], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    job.stdout.readline()
    return job


def read_outcome(directory: Path) -> tuple:
    state = read_checkpoint(max(directory.glob("run/checkpoints/*.safetensors")))
    rows = map(json.loads, (directory / "run/metrics.jsonl").read_text().splitlines())
    curve = [(row["epoch"], row["train_bound"], row["validation_nll"]) for row in rows]
    return {name: t.tolist() for name, t in state.tensors.items()}, curve, common.read_results(directory)["test_nll"]


def main(scratch: Path, kills: int, ranks: int) -> None:
    job, began = start_job(scratch / "unbroken", ranks), time.perf_counter()
    assert job.wait() == 0
    duration, expected = time.perf_counter() - began, read_outcome(scratch / "unbroken")
    last_checkpoint = max(scratch.glob("unbroken/run/checkpoints/*.safetensors")).name
    killed = late = runs = 0
    while killed < kills:
        directory, runs = scratch / str(runs), runs + 1
        while not (directory / "run/results.json").exists():
            job = start_job(directory, ranks)
            try:
                assert job.wait(random.uniform(0, duration / 2) if killed < kills else None) == 0
            except psutil.TimeoutExpired:
                family = [job, *job.children(recursive=True)]
                for process in family:
                    if process.is_running():
                        process.kill()
                job.wait()
                killed, late = killed + 1, late + (directory / "run/checkpoints" / last_checkpoint).exists()
        assert read_outcome(directory) == expected, f"run {runs} differs"
    print(f"{killed} kills, {late} of them after the last step, over {runs} runs: each ended as the unbroken one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
