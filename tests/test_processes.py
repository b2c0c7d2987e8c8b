"""Real launchers and real ranks: equal results, and every fault that a context brings."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from helpers import ROOT, VARIANTS, assert_same_run, build_train_args, read_history, read_results
from processes import build_launcher, find_free_port, run_cli, run_script, start_cli, wait_for_exit

import iwae_dist
from iwae_dist import cli
from iwae_dist.checkpointing.checkpoint import read_checkpoint
from iwae_dist.checkpointing.run_directory import RunDirectory
from iwae_dist.presets import resolve_config

ROUNDING = 2e-5
OFTEN = {"checkpoint.every_seconds": 0}


def read_saved_step(out):
    return read_checkpoint(max(out.glob("checkpoints/*.safetensors"))).header["progress"]["step"]


def assert_continues(tiny, out, tiny_run, atol=0.0):
    assert not (out / "results.json").exists()
    iwae_dist.train("reference", tiny | {"out": out})
    assert_same_run(out, tiny_run, atol)


def test_three_ranks_equal_one(tiny, tiny_run, tmp_path):
    """The last batch holds one example, so two ranks have an empty share."""
    output = run_cli(build_train_args(tiny, tmp_path), ranks=3).stdout
    assert output.startswith("3 processes on cpu, fp32") and output.count("test NLL") == 1
    assert read_results(tmp_path)["world_size"] == 3
    assert_same_run(tmp_path, tiny_run, ROUNDING)


def test_launcher_restarts_after_a_ranks_death_and_the_run_resumes_bit_for_bit(tiny, tmp_path):
    run_cli(build_train_args(tiny, tmp_path / "whole"), ranks=2)
    fault = {"do": "signal", "signals": ["SIGKILL"], "step": 10, "rank": 1}
    again = run_cli(
        build_train_args(tiny | OFTEN, tmp_path / "again"), prefix=build_launcher(2, "--max_restarts=1"), fault=fault
    )
    assert "continuing from step" in again.stdout
    assert_same_run(tmp_path / "again", tmp_path / "whole")


def test_every_variant_gives_the_same_run_on_two_ranks(tiny, tmp_path):
    script = tmp_path / "variants.py"
    jobs = [tiny | options | {"out": str(tmp_path / name)} for name, options in VARIANTS.items()]
    script.write_text(f"import iwae_dist\nfor job in {jobs}:\n    iwae_dist.train('reference', job)")
    run_script([script], ranks=2)
    for job in jobs:
        iwae_dist.train("reference", job | {"out": job["out"] + "-alone"})
        assert read_results(job["out"])["world_size"] == 2
        assert_same_run(job["out"], job["out"] + "-alone", 5 * ROUNDING)


RECIPES_SCRIPT = """
import contextlib, iwae_dist, json, sys
from unittest.mock import patch
from iwae_dist.runtime.distributed import DistributedContext
from iwae_dist.errors import StopRequested

for preset, options in json.loads(sys.argv[1]).items():
    iwae_dist.train(preset, options | {"out": f"{preset}-whole"})
    polls = iter(range(100))
    stop_requested = property(lambda _: next(polls) >= 1)
    with patch.object(DistributedContext, "stop_requested", stop_requested), contextlib.suppress(StopRequested):
        iwae_dist.train(preset, options | {"out": f"{preset}-parts"})
    iwae_dist.train(preset, options | {"out": f"{preset}-parts"})
"""


def test_each_recipe_runs_on_two_ranks_and_resumes_bit_for_bit(tiny, tmp_path):
    """The presets' own objectives, optimizers and models, made narrow, for six steps that span both values of k."""
    options = {key: value for key, value in tiny.items() if not key.startswith(("model.", "objective."))}
    options |= {"model.likelihood": "bernoulli", "model.widths": 16, "train.epochs": 2, "train.batch_size": 27}
    jobs = dict.fromkeys(["mnist", "autoregressive", "best", "fast-1layer", "fast-2layer"], options)
    (tmp_path / "recipes.py").write_text(RECIPES_SCRIPT)
    output = run_script(["recipes.py", json.dumps(jobs)], ranks=2, cwd=tmp_path).stdout
    assert output.count("continuing from") == len(jobs)
    for preset in jobs:
        whole = tmp_path / f"{preset}-whole"
        assert read_results(whole)["world_size"] == 2
        assert_same_run(whole, tmp_path / f"{preset}-parts")
        alone = iwae_dist.train(preset, options | {"out": tmp_path / f"{preset}-alone"})
        assert read_results(whole)["test_nll"] == pytest.approx(alone["test_nll"], abs=0.02)


def test_scores_do_not_depend_on_the_ranks(tiny_run, tmp_path):
    args = ["evaluate", str(tiny_run), "--eval.k=400", "--json", "--scores"]
    cli.run([*args, str(tmp_path / "1.csv")])
    for ranks in (2, 3):
        results = json.loads(run_cli([*args, tmp_path / f"{ranks}.csv"], ranks=ranks).stdout)
        assert (results["world_size"], results["test_examples"]) == (ranks, 13)
        one, many = (np.loadtxt(tmp_path / f"{n}.csv", delimiter=",", skiprows=1, usecols=(0, 1)) for n in (1, ranks))
        np.testing.assert_allclose(many, one, atol=2e-4, rtol=0)


def test_two_nodes_continue_from_a_checkpoint_that_only_the_first_holds(tiny, tiny_run, tmp_path):
    fault = {"do": "signal", "signals": ["SIGINT", "SIGTERM"], "step": 2}
    stopped = run_cli(build_train_args(tiny, tmp_path / "node0"), exit_code=75, fault=fault)
    assert "unfinished" in stopped.stderr and stopped.stderr.count("\n") == 1
    assert 2 <= read_saved_step(tmp_path / "node0") < 6
    port, config = find_free_port(), f"--config_file={ROOT}/launch/accelerate/multi-node.yaml"
    nodes = [
        start_cli(
            build_train_args(tiny, tmp_path / f"node{node}"),
            prefix=build_launcher(2, config, f"--machine_rank={node}", "--main_process_ip=127.0.0.1", port=port),
        )
        for node in (0, 1)
    ]
    assert "continuing from step" in [wait_for_exit(node) for node in nodes][0].stdout  # noqa: RUF015
    assert not (tmp_path / "node1").exists()
    assert_same_run(tmp_path / "node0", tiny_run, ROUNDING)


@pytest.mark.parametrize(
    ("ranks", "name", "to_launcher"),
    [(1, "SIGINT", True), (2, "SIGTERM", True), (2, "SIGUSR1", True), (2, "SIGUSR1", False)],
)
def test_a_signal_stops_every_rank_and_saves(ranks, name, to_launcher, tiny, tiny_run, tmp_path):
    fault = {"do": "signal", "signals": [name], "launcher": to_launcher, "step": 9, "rank": ranks - 1, "wait": 0.7}
    options = {"prefix": build_launcher(ranks)} if to_launcher else {"ranks": ranks}
    stopped = run_cli(build_train_args(tiny, tmp_path), exit_code=None, fault=fault, **options)
    assert re.findall(r"iwae-dist: stopped at step (\d+)", stopped.stderr) == [str(read_saved_step(tmp_path))]
    assert 9 <= read_saved_step(tmp_path) <= 12
    assert_continues(tiny, tmp_path, tiny_run, ROUNDING * (ranks > 1))


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ({"do": "kill in save", "step": 10}, -signal.SIGKILL),
        ({"do": "signal in test", "signals": ["SIGKILL"]}, -signal.SIGKILL),
        ({"do": "signal in test", "signals": ["SIGTERM"]}, 75),
        ({"do": "fill disk", "step": 10}, 2),
    ],
)
def test_interrupted_run_resumes_to_the_same_weights(fault, code, tiny, tiny_run, tmp_path):
    broken = run_cli(build_train_args(tiny | OFTEN, tmp_path), exit_code=code, fault=fault)
    if fault["do"] == "fill disk":
        assert re.fullmatch(r"iwae-dist: cannot write .*: No space left on device\n", broken.stderr)
    assert [read_checkpoint(path) for path in tmp_path.glob("checkpoints/step-*")]
    assert_continues(tiny, tmp_path, tiny_run)
    assert not list(tmp_path.rglob("*.partial"))


def test_one_ranks_exception_is_shown_once(tiny, tmp_path):
    failed = run_cli(
        build_train_args(tiny, tmp_path), None, prefix=build_launcher(2), fault={"do": "raise", "step": 3, "rank": 1}
    )
    assert failed.stderr.count("Traceback") == failed.stderr.count("RuntimeError: the injected fault") == 1


def test_one_ranks_nan_skips_the_step_on_all(tiny, tmp_path):
    fault = {"do": "nan", "step": 8, "rank": 1}
    run_cli(build_train_args(tiny | {"train.precision": "bf16"}, tmp_path), ranks=2, fault=fault)
    assert [row["skipped_steps"] for row in read_history(tmp_path)] == [0, 1, 1, 1]
    assert read_results(tmp_path)["precision"] == "bf16"


def test_a_failed_download_stops_every_rank_with_one_line(tmp_path):
    args = [
        "train",
        f"--data.root={tmp_path}",
        f"--data.mirror=http://127.0.0.1:{find_free_port()}",
        f"--out={tmp_path}/run",
    ]
    (line,) = re.findall("iwae-dist: .*", run_cli(args, None, ranks=2).stderr)
    assert "--data.root" in line and "quickstart" in line


def test_a_batch_smaller_than_the_ranks_is_refused(tiny, tmp_path):
    failed = run_cli(build_train_args(tiny | {"train.batch_size": 1}, tmp_path / "run"), None, ranks=2)
    assert failed.stderr.count("batch_size 1 is smaller than the 2 processes") == 1
    assert not (tmp_path / "run").exists()


def test_world_size_mismatch_raises(tiny, tmp_path):
    failed = run_cli(build_train_args(tiny, tmp_path), None, prefix=build_launcher(1, "--cpu", "--num_processes=2"))
    assert "2 processes were requested" in failed.stderr


THREADS_SCRIPT = """
import os, psutil, torch
from iwae_dist.runtime.distributed import DistributedContext

psutil.cpu_count, os.sched_getaffinity = lambda logical: 5, lambda pid: {0, 1, 2}
torch.set_num_threads(1)
DistributedContext()
print(torch.get_num_threads())
"""


def test_a_launched_cpu_process_uses_every_core_unless_omp_num_threads_is_set(tmp_path, monkeypatch):
    script = tmp_path / "threads.py"
    script.write_text(THREADS_SCRIPT)
    assert int(subprocess.check_output([*build_launcher(1), script])) == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert int(subprocess.check_output([*build_launcher(1), script])) == 3


def test_a_second_job_on_the_directory_is_refused(tiny, tmp_path):
    with closing(RunDirectory(tmp_path)) as directory:
        directory.claim(resolve_config("reference", tiny | {"data.binarize": "dynamic"}), {"id": "a", "data": {}})
        (tmp_path / "run.json").unlink()
        (tmp_path / "config.yaml").unlink()
        error = run_cli(build_train_args(tiny, tmp_path), exit_code=2).stderr
    assert "another live job" in error and f"process {os.getpid()} on" in error and f"remove {tmp_path}/.lock" in error
    assert not (tmp_path / "config.yaml").exists()


def test_training_needs_no_wandb_when_it_is_disabled(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(iwae_dist.UserError, match=r"--wandb\.mode disabled"):
        iwae_dist.train("reference", tiny | {"out": tmp_path, "wandb.mode": "auto"})
    assert iwae_dist.train("reference", tiny | {"out": tmp_path})["epochs"] == 4


def test_launcher_precision_does_not_block_a_resume(tiny, tmp_path):
    options = {key: value for key, value in tiny.items() if key != "train.precision"}
    args, fault = build_train_args(options, tmp_path), {"do": "signal", "signals": ["SIGTERM"], "step": 2}
    stopped = run_cli(args, None, prefix=build_launcher(1, "--mixed_precision=no"), fault=fault)
    assert stopped.stdout.startswith("1 process on cpu, fp32")
    assert "continuing from" in run_cli(args, prefix=build_launcher(1, "--mixed_precision=bf16")).stdout
    assert read_results(tmp_path)["precision"] == "bf16"


def test_ranks_with_different_precisions_are_refused(tmp_path):
    (tmp_path / "ranks.py").write_text(
        "from iwae_dist.runtime.distributed import DistributedContext\n"
        "(context := DistributedContext()).resolve_precision(['fp32', 'bf16'][context.rank])"
    )
    process = run_script([tmp_path / "ranks.py"], None, ranks=2)
    assert "the ranks have different precisions (fp32, bf16)" in process.stderr
