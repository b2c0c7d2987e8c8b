"""Settings, and the command line's answer to bad ones."""

import os
import subprocess
import sys

import pytest
import yaml
from helpers import ROOT, assert_same_run, build_train_args, to_flags
from processes import run_cli

from iwae_dist import Config, UserError, cli
from iwae_dist.options import check_effective
from iwae_dist.presets import list_presets, resolve_config


@pytest.mark.parametrize("preset", list_presets())
def test_presets_round_trip_through_config_yaml(preset, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(resolve_config(preset).to_dict()))
    assert resolve_config(tmp_path / "config.yaml") == resolve_config(preset)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_parses_in_any_encoding_and_line_ending(encoding, tmp_path):
    text = (
        "notes: 'é: {x}'\r\noptimizer:\r\n  lr: 1e-2\r\nobjective.k: 7\r\neval:\r\n#  k: 3\r\nmodel: {latents: 9}\r\n"
    )
    (tmp_path / "mine.yml").write_bytes(text.encode(encoding))
    config = resolve_config(tmp_path / "mine.yml")
    assert (config.notes, config.optimizer.lr, config.objective.k, config.model.latents) == ("é: {x}", 0.01, 7, (9,))
    assert config.out == "runs/mine"


def test_option_overrides_the_config_at_any_position(tiny, tiny_run, tmp_path):
    cli.run(["train", *to_flags(tiny), "--config", "reference", "--out", str(tmp_path / "a")])
    cli.run(["train", "--config", str(tiny_run / "config.yaml"), "--out", str(tmp_path / "b")])
    assert_same_run(tmp_path / "a", tiny_run)
    assert_same_run(tmp_path / "b", tiny_run)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--objective.kk=3", "unknown option --objective.kk=3 for iwae-dist train; did you mean objective.k"),
        ("--objective.k=0", "objective.k must be between 1 and"),
        ("--objective.k=2.5", "objective.k: Expected type: int"),
        ("--eval.k=1000001", "eval.k must be between 1 and 1000000"),
        ("--optimizer.lr=nan", "optimizer.lr must be at least 0"),
        ("--objective.name=elbo", "objective.name: Expected .*vae.*iwae"),
        ("--objective.resample=9", "must be at most objective.k"),
        ("--objective.m=2", "objective.m is for miwae and piwae"),
        ("--model.widths=3,4", "model.widths needs one width"),
        ("--model.latents=[]", "model.latents must not be empty"),
        ("--objective.beta=0.5", "objective.beta has no effect here: it needs objective.name ciwae"),
        ("--objective.alpha=0.1", "objective.alpha has no effect"),
        ("--objective.early_k=2", "objective.early_k has no effect"),
        ("--model.components=9", "model.components has no effect"),
        ("--model.channels=9", "model.channels has no effect"),
        ("--objective.name=miwae", "miwae needs objective.m"),
        ("--objective.name=piwae", "piwae needs objective.m"),
        ("--data.name=kmnist", "data.name has no effect"),
        ("--model.likelihood=logistic --data.binarize=dynamic", "for the bernoulli likelihood only"),
        ("--data.shape=5,5", "data.shape .* does not fit"),
        ("--train.cuda_graph=true", "the device is the CPU"),
        ("--wandb.project=team/project", "wandb.project 'team/project' must have"),
        ("--out=", "out must not be empty"),
        ("--train.precision=fp16", "fp16 needs a GPU"),
        ("--data.path=/no/such.npy", "/no/such.npy: No such file"),
        ("--config=missing.yaml", "missing.yaml is neither a file nor a preset"),
        ("--init=/no/such.safetensors", "/no/such.safetensors: No such file"),
        (
            "--model.widths=4096 --model.decoder_depth=3 --model.latents=16384 --model.encoder_depth=0 "
            "--objective.k=100000",
            "(a step|training) needs",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(option, cause, tiny, tmp_path):
    with pytest.raises(UserError, match=cause.replace("[", r"\[")):
        cli.run([*build_train_args(tiny, tmp_path / "run"), *option.split()])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: {epoch: 3}", "unknown setting train.epoch; did you mean train.epochs"),
        ("a: [", "not valid YAML"),
        ("", "must hold"),
        pytest.param("a: " + "[" * 5000, "not valid YAML", id="deep nesting"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)),
            "a1 is not a setting",
            id="aliases",
        ),
        ("train: &a {train: *a}", "train.train is not a setting"),
        ("train: {epochs: 3}\ntrain.epochs: 4", "train.epochs appears twice"),
        ("extends: nothing", "extends nothing, which is not a preset"),
        ("train: {epochs: 3}\ntrain: {batch_size: 9}", "train appears twice"),
        ("data: {root: [1]}", "data.root: "),
    ],
)
def test_a_bad_file_gets_one_line_and_an_exit_code(text, cause, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    error = run_cli(["train", "--config", tmp_path / "bad.yaml"], exit_code=2).stderr
    assert cause in error and error.count("\n") == 1


def test_a_config_made_in_python_is_checked_too():
    with pytest.raises(UserError, match="seed must be between"):
        Config(seed=-1)


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from iwae_dist.cli import main; main()"
    assert "--objective.k" in subprocess.check_output([sys.executable, "-c", code, "train", "--help"], text=True)


def test_sweep_trials_parse_and_get_separate_directories(monkeypatch):
    sweep, seen = yaml.safe_load((ROOT / "configs/sweeps/objective.yaml").read_text()), []
    monkeypatch.setattr("iwae_dist.cli.train", seen.append)
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for trial in (0, -1):
        monkeypatch.setenv("WANDB_RUN_ID", f"trial{trial}")
        cli.run(sweep["command"][3:-1] + to_flags({key: p["values"][trial] for key, p in sweep["parameters"].items()}))
    assert [(c.out, c.objective.k) for c in seen] == [("runs/reference-trial0", 1), ("runs/reference-trial-1", 50)]


def test_yaml_strings_stay_as_typed_over_the_extended_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("extends: best\nout: 2027_01\nnotes: 1.10\ndata: {path: 0123}\ninit: null")
    config = resolve_config("a.yaml")
    assert (config.out, config.notes, config.data.path) == ("2027_01", "1.10", str(tmp_path / "0123"))
    assert config.init is None and config.model == resolve_config("best").model


def test_inherited_values_are_never_refused(tmp_path):
    config = resolve_config("best", {"objective.name": "vae", "objective.k": 1, "model.prior": "normal"})
    check_effective(config)
    assert (config.objective.resample, config.objective.early_k) == (0, 1)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
    check_effective(resolve_config(tmp_path / "config.yaml"))
    (tmp_path / "mine.yaml").write_text("model: {components: 3}")
    with pytest.raises(UserError, match="components has no effect"):
        check_effective(resolve_config(tmp_path / "mine.yaml"))


def test_the_last_of_a_repeated_option_counts(monkeypatch):
    monkeypatch.setattr("iwae_dist.cli.train", (configs := []).append)
    cli.run(["train", "--config=best", "--seed=1", "--config=paper", "--seed=2", "--notes={a: 1}"])
    assert (configs[0].seed, configs[0].train.epochs, configs[0].notes) == (2, 3280, "{a: 1}")


def test_help_shows_the_default_presets_values():
    assert "Gaussians in the mixture prior (1024)" in " ".join(run_cli(["train", "--help"]).stdout.split())


def test_closed_standard_output_loses_no_run(tiny, tmp_path):
    run_cli(build_train_args(tiny, tmp_path), prefix=("bash", "-c", 'exec "$@" >&-', "-", sys.executable))
    assert (tmp_path / "results.json").exists()


def test_setup_refuses_an_older_python_in_one_line(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -V ] && echo Python 3.12.1')
    python.chmod(0o755)
    env = os.environ | {"PYTHON": str(python), "IWAE_VENV": str(tmp_path / "venv")}
    process = subprocess.run([ROOT / "launch/train.sh"], env=env, capture_output=True, text=True)
    assert process.returncode == 2 and process.stderr.count("\n") == 1 and "3.15 or later" in process.stderr
