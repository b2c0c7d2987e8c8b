"""Grids of runs, their reports, and sweep trials."""

import json
import re
import statistics

import numpy as np
import pytest
from helpers import assert_same_run, build_train_args, call_cli, read_results, read_table, take_snapshot, to_flags
from processes import run_cli, run_script
from wandb_stand_in import StandIn

import iwae_dist
from iwae_dist import UserError
from iwae_dist.checkpointing.run_directory import RunDirectory
from iwae_dist.cli.grid import expand_grid
from iwae_dist.training import run_data

PARAMS = {"seed": "0,1", "objective.k": "3,10"}
NAMES = [f"objective.k={k},seed={seed}" for k in (3, 10) for seed in (0, 1)]


def build_grid_args(options, params, out, *extra):
    options = {key: value for key, value in options.items() if key not in params}
    return [
        "grid",
        "--config=reference",
        *to_flags(options),
        *(f"--param={key}={values}" for key, values in params.items()),
        *extra,
        f"--out={out}",
    ]


def read_summary(out):
    return json.loads((out / "grid.json").read_text())


@pytest.fixture(scope="module")
def study(tiny, tmp_path_factory):
    call_cli(*build_grid_args(tiny, PARAMS, out := tmp_path_factory.mktemp("grid") / "study", "--runs_per_device=3"))
    return out


def test_interleaved_runs_equal_runs_made_alone(study, tiny, tiny_run, tmp_path):
    assert_same_run(study / NAMES[0], tiny_run)
    iwae_dist.train("reference", tiny | {"objective.k": 10, "seed": 1, "out": tmp_path})
    assert_same_run(study / NAMES[3], tmp_path)
    summary = read_summary(study)
    assert summary["runs"] == {
        name: {"status": "finished", "test_nll": read_results(study / name)["test_nll"]} for name in NAMES
    }
    assert summary["train_images_per_second"] > 0


def test_more_values_and_params_extend_a_grid_and_share_its_data(tiny, tmp_path, monkeypatch):
    call_cli(*build_grid_args(tiny, {"objective.k": "3"}, tmp_path))
    before, calls, load = take_snapshot(tmp_path / "objective.k=3"), [], run_data.read_given_splits
    monkeypatch.setattr(run_data, "read_given_splits", lambda *args: calls.append(args) or load(*args))
    call_cli(*build_grid_args(tiny, PARAMS, tmp_path))
    assert set(read_summary(tmp_path)["runs"]) == {"objective.k=3", *NAMES[1:]}
    assert take_snapshot(tmp_path / "objective.k=3") == before
    assert len(calls) == 2  # for the new runs, and for the finished one, by its own schema


def test_two_ranks_stop_together_and_resume_to_the_same_runs(study, tiny, tmp_path):
    args = build_grid_args(tiny, PARAMS, tmp_path, "--runs_per_device=2")
    fault = {"do": "signal", "signals": ["SIGTERM"], "step": 5, "rank": 1, "wait": 0.5}
    assert "the same command continues" in run_cli(args, None, ranks=2, fault=fault).stderr
    assert "unfinished" in {outcome["status"] for outcome in read_summary(tmp_path)["runs"].values()}
    assert "continuing from step" in run_cli(args, ranks=2).stdout
    for name in NAMES:
        assert read_results(tmp_path / name)["world_size"] == 1
        assert_same_run(tmp_path / name, study / name)


def test_nodes_that_do_not_share_the_directory_are_refused(tiny, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    (tmp_path / "node.py").write_text("import os, iwae_dist.cli; os.chdir(os.environ['RANK']); iwae_dist.cli.main()")
    failed = run_script(["node.py", *build_grid_args(tiny, PARAMS, "study")], exit_code=2, ranks=2, cwd=tmp_path)
    assert "an --out that all nodes share" in failed.stderr and not list(tmp_path.glob("*/study/*"))


def test_failed_run_is_reported_and_the_others_finish(tiny, tmp_path):
    with pytest.raises(UserError, match=r"1 of 2 runs failed; optimizer\.lr=1e30: training diverged"):
        call_cli(*build_grid_args(tiny, {"optimizer.lr": "1e30,1e-3"}, tmp_path, "--runs_per_device=2"))
    assert [outcome["status"] for outcome in read_summary(tmp_path)["runs"].values()] == ["failed", "finished"]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"objective.k": "3,0"}, "objective.k=0: objective.k must be between"),
        ({"objective.kk": "3"}, "did you mean objective.k"),
        ({"objective.name": "iwae,miwae"}, "miwae needs objective.m"),
        ({"data.shape": "[784],[5,5]"}, "does not fit"),
        ({"wandb.project": "a,b/c"}, "wandb.project 'b/c' must have"),
        ({"seed": "1,,2"}, "must read KEY=V1,V2"),
        ({"config": "mnist"}, "config is given twice"),
        (dict.fromkeys(["seed", "objective.k"], ",".join(map(str, range(1, 200)))), "the limit is 10,000"),
    ],
)
def test_every_combination_is_validated_before_any_starts(params, cause, tiny, tmp_path):
    with pytest.raises(UserError, match=cause):
        call_cli(*build_grid_args(tiny, params, tmp_path / "grid"))
    assert not (tmp_path / "grid").exists()


def test_params_take_configs_lists_and_paths():
    params = ["model.latents=[8],[8, 4]", "config=paper,best", "data.path=../a/x.npy,../a_x.npy"]
    _, configs = expand_grid(None, {"out": "study"}, params)
    assert len(configs) == 8 and all(
        config.out == f"study/{name}" and "/" not in name for name, config in configs.items()
    )
    assert {(config.model.latents, config.train.epochs) for config in configs.values()} == {
        (latents, epochs) for latents in [(8,), (8, 4)] for epochs in (3280, 120)
    }


def test_report_gives_means_over_seeds_and_paired_differences(study, tmp_path):
    call_cli("report", study, "--out", tmp_path / "a.csv")
    first, second = read_table(tmp_path / "a.csv")
    nll = [read_results(study / name)["test_nll"] for name in NAMES]
    assert (first["group"], second["group"], second["baseline"]) == ("objective.k=3", "objective.k=10", "objective.k=3")
    assert [float(second[key]) for key in ("seeds", "test_nll_mean", "test_nll_std")] == pytest.approx(
        [2, statistics.mean(nll[2:]), statistics.stdev(nll[2:])]
    )
    scores = []
    for name in NAMES:
        call_cli("evaluate", study / name, "--eval.k=20", "--train.precision=fp32", "--scores", tmp_path / "s.csv")
        scores.append([float(row["log_likelihood"]) for row in read_table(tmp_path / "s.csv")])
    differences = np.array([0.5, 0.5, -0.5, -0.5]) @ scores
    assert [float(second["difference"]), float(second["difference_se"])] == pytest.approx(
        [differences.mean(), differences.std(ddof=1) / 13**0.5], abs=1e-4
    )


def test_report_compares_no_unlike_metrics_and_keeps_text_as_text(study, tiny, tmp_path):
    iwae_dist.train("reference", tiny | {"eval.k": 5, "out": (odd := tmp_path / "=a_$|{b}")})
    call_cli("report", study, odd, "--out", tmp_path / "a.csv")
    assert [bool(row["difference"]) for row in read_table(tmp_path / "a.csv")] == [False, False, True]
    for suffix, expected in [("csv", "\n'=a_$|{b},"), ("md", r"| =a\_\$\|{b} |"), ("tex", r"=a\_\$\textbar{}\{b\} &")]:
        call_cli("report", odd, "--out", tmp_path / f"a.{suffix}")
        assert expected in (tmp_path / f"a.{suffix}").read_text()
    call_cli("report", study, odd, "--out", tmp_path / "a.pdf")
    assert len(re.findall(rb"/Type /Page\b", (tmp_path / "a.pdf").read_bytes())) == 2


def test_published_report_has_a_run_set_for_each_group(study):
    with StandIn() as server:
        run_cli(["report", study, "--publish"], env=server.env)
        server.shutdown()
    assert [run["groupName"] for run in server.runs.values()] == ["study"] * 4
    (grid,) = [block for block in server.reports[0]["blocks"] if block["type"] == "panel-grid"]
    assert [run_set["name"] for run_set in grid["metadata"]["runSets"]] == ["objective.k=3", "objective.k=10"]


def test_sweep_parameters_reach_every_rank_without_args(tiny, tmp_path):
    (tmp_path / "trial.yaml").write_text("wandb_version: 1\nobjective.k: {value: 7}\noptimizer: {value: {lr: 0.002}}")
    env = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial", "WANDB_SWEEP_PARAM_PATH": str(tmp_path / "trial.yaml")}
    run_cli(build_train_args(tiny, tmp_path / "run"), ranks=2, env=env)
    assert RunDirectory(tmp_path / "run").read_config().objective.k == 7
    iwae_dist.train("reference", tiny | {"objective.k": 7, "optimizer.lr": 0.002, "out": tmp_path / "expected"})
    assert_same_run(tmp_path / "run", tmp_path / "expected", atol=2e-5)
