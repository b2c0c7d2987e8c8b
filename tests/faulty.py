"""The command line, with one fault injected: faulty.py '{"do": ..., "step": N, "rank": R}' train ..."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from iwae_dist import cli
from iwae_dist.evaluation.evaluator import Evaluator
from iwae_dist.training.step import Step

TEST_K = 20
fault = json.loads(sys.argv.pop(1))
action, steps = fault["do"], 0
is_faulty_rank = int(os.environ.get("RANK", 0)) == fault.get("rank", 0)
is_faulty_rank &= os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
out = Path(sys.argv[-1].removeprefix("--out="))
real_step, real_score = Step.__call__, Evaluator._score_rows


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def faulty_step(self, batch, step_index):
    global steps
    steps += 1
    if steps == fault.get("step"):
        match action:
            case "signal":
                for name in fault["signals"]:
                    os.kill(os.getppid() if fault.get("launcher") else os.getpid(), getattr(signal, name))
                time.sleep(fault.get("wait", 0))
            case "raise":
                raise RuntimeError("the injected fault")
            case "kill in save":
                os.fsync = kill_self
            case "fill disk":
                for step in range(100):
                    (out / f"checkpoints/.step-{step:010d}.safetensors.partial").symlink_to("/dev/full")
            case "nan":
                batch = batch._replace(weight=batch.weight * float("nan"))
    real_step(self, batch, step_index)


def faulty_score(self, *args):
    if action == "signal in test" and self.sampler.k == TEST_K:
        os.kill(os.getpid(), getattr(signal, fault["signals"][0]))
    return real_score(self, *args)


if is_faulty_rank:
    Step.__call__, Evaluator._score_rows = faulty_step, faulty_score
cli.main()
