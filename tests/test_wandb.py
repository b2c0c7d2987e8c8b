"""The real wandb client: offline, and against a stand-in server."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import build_train_args, read_history, read_results, take_snapshot
from processes import find_free_port, run_cli, run_script
from wandb_stand_in import KEY, StandIn, offline_records

import iwae_dist
from iwae_dist.checkpointing.run_directory import RunDirectory

STOP = {"do": "signal", "signals": ["SIGTERM"], "step": 15, "wait": 1}


@pytest.fixture
def server():
    with StandIn() as stand_in:
        yield stand_in
        stand_in.shutdown()


def assert_complete(server, out, has_examples=False):
    """Every epoch once, the images, the test NLL, and the very bytes of the model."""
    rows = server.get_history(json.loads((out / "run.json").read_text())["id"])
    curve = [(row["epoch"], row["validation_nll"]) for row in rows if "validation_nll" in row]
    assert curve == [(row["epoch"], row["validation_nll"]) for row in read_history(out)]
    assert [row["test_nll"] for row in rows if "test_nll" in row] == [read_results(out)["test_nll"]]
    assert {"latest", "best"} == set(server.artifacts[-1]["alias_names"])
    assert json.loads(server.artifacts[-1]["metadata"])["test_nll"] == read_results(out)["test_nll"]
    for path in ("model.safetensors", "samples.png"):
        assert (out / path).read_bytes() in server.blobs.values()
    assert ((out / "reconstructions.png").read_bytes() in server.blobs.values()) == has_examples


def test_an_offline_run_is_complete_after_a_kill_and_syncs_from_a_copy(tiny, server, tmp_path):
    out, no_key = tmp_path / "run", {"WANDB_MODE": "online"}
    args = build_train_args(
        tiny | {"wandb.mode": "auto", "checkpoint.every_seconds": 0, "wandb.log_examples": True}, out
    )
    run_cli(args, exit_code=-9, fault=STOP | {"signals": ["SIGKILL"]}, env=no_key)
    assert f"iwae-dist sync {out}" in run_cli(args, env=no_key).stdout

    (file,) = out.glob("wandb/offline-run-*/*.wandb")
    records = list(offline_records(file))
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    assert [row["train_bound"] for row in rows if "train_bound" in row] == [
        row["train_bound"] for row in read_history(out)
    ]
    assert any({"samples", "reconstructions"} <= row.keys() for row in rows)
    assert len(list(file.parent.glob("files/media/images/*.png"))) == 2
    assert any(item.key == "objective" for record in records for item in record.run.config.update)
    assert any("test_nll_se" in (i.key, *i.nested_key) for record in records for i in record.summary.update)
    (artifact,) = [record.artifact for record in records if record.HasField("artifact")]
    assert Path(artifact.manifest.contents[0].local_path).read_bytes() == (out / "model.safetensors").read_bytes()

    moved = Path(shutil.move(out, tmp_path / "elsewhere"))
    run_cli(["sync", moved], env=server.env)
    assert_complete(server, moved, has_examples=True)


def test_an_online_run_resumes_and_its_model_is_fetched_and_reported(tiny, server, tmp_path):
    out = tmp_path / "run"
    args = build_train_args(tiny | {"wandb.mode": "auto", "checkpoint.every_seconds": 0, "notes": "<b>|[a](b)"}, out)
    logs = [run_cli(args, exit_code=75, fault=STOP, env=server.env), run_cli(args, env=server.env)]
    assert_complete(server, out)
    assert ["latest"] in [artifact["alias_names"] for artifact in server.artifacts]  # a whole training state

    address, cache = logs[-1].stdout.split()[-1], {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    logs.append(run_cli(["evaluate", address, "--eval.k=20", "--json"], env=server.env | cache))
    assert json.loads(logs[-1].stdout)["test_nll"] == pytest.approx(read_results(out)["test_nll"], abs=0.1)
    (cached,) = tmp_path.glob("cache/**/model.safetensors")
    assert cached.read_bytes() == (out / "model.safetensors").read_bytes()
    run_cli(["sample", address, "--wandb.mode=offline", "--out", tmp_path / "a.png"], env=server.env | cache)
    assert server.used == [len(server.artifacts) - 1]  # the offline use is not recorded
    missing = run_cli(["evaluate", "wandb://team/iwae-dist/nothing:best"], exit_code=2, env=server.env).stderr
    assert "cannot fetch wandb://team/iwae-dist/nothing:best" in missing and missing.count("\n") == 1

    logs.append(run_cli(["report", out, "--publish"], env=server.env))
    assert_complete(server, out)
    table, _, grid = [
        block
        for block in server.reports[0]["blocks"]
        if block.get("children") != [{"text": ""}] or block["type"] != "paragraph"
    ]
    assert r"\<b\>\|\[a\](b)" in table["content"] and f"{read_results(out)['test_nll']:.2f}" in table[
        "content"
    ].replace("\\", "")
    for expected in ("validation_nll", "test_nll_at_k", "images_per_second", "samples", next(iter(server.runs))):
        assert expected in json.dumps(grid)
    assert not any(KEY in log.stdout + log.stderr for log in logs)
    assert not any(KEY.encode() in content for content, _ in take_snapshot(tmp_path).values())


@pytest.mark.parametrize("dies", ["before the start", "at the first artifact"])
def test_a_run_survives_a_dead_server_and_syncs_later(dies, tiny, server, tmp_path):
    server.dies_at = "CreateArtifact"
    nowhere = {"WANDB_BASE_URL": f"http://127.0.0.1:{find_free_port()}"} if dies == "before the start" else {}
    done = run_cli(build_train_args(tiny | {"wandb.mode": "online"}, tmp_path), env=server.env | nowhere)
    assert f"iwae-dist sync {tmp_path}" in done.stdout and read_results(tmp_path)["epochs"] == 4
    assert server.dead == (not nowhere) and (tmp_path / "model.safetensors").read_bytes() not in server.blobs.values()
    if server.dead:
        assert "after 2 seconds" in run_cli(["sync", tmp_path, "--timeout=2"], exit_code=2, env=server.env).stderr
    server.dies_at, server.dead = None, False
    run_cli(["sync", tmp_path], env=server.env)
    assert_complete(server, tmp_path)


@pytest.mark.parametrize("setting", ["offline", "disabled", "dryrun"])
def test_wandbs_own_mode_is_followed_despite_a_key(setting, tiny, server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    env = {key: value for key, value in server.env.items() if key != "WANDB_MODE"}
    if setting == "dryrun":
        env["WANDB_MODE"] = setting
    else:
        subprocess.run([sys.executable, "-m", "wandb", setting], cwd=tmp_path, check=True, capture_output=True)
    run_cli(build_train_args(tiny | {"wandb.mode": "auto"}, tmp_path / "run"), env=env, cwd=tmp_path)
    assert not server.runs and bool(list(tmp_path.glob("run/wandb/offline-run-*"))) == (setting != "disabled")


def test_resolved_destination_is_stored_for_a_later_sync(tiny, server, tmp_path, monkeypatch):
    variables = {"WANDB_PROJECT": "mine", "WANDB_ENTITY": "team", "WANDB_NAME": "first", "WANDB_RUN_ID": "k=5+seed1"}
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        iwae_dist.train("reference", tiny | {"out": tmp_path / "a"})
        iwae_dist.train("reference", tiny | {"out": tmp_path / "b", "wandb.project": "option"})
        patch.setenv("WANDB_SWEEP_ID", "sweep")
        iwae_dist.train("reference", tiny | {"out": tmp_path / "c", "wandb.project": "option"})
    assert [RunDirectory(tmp_path / name).read_config().wandb.project for name in "abc"] == ["mine", "option", "mine"]
    run_cli(["sync", tmp_path / "a"], env=server.env)
    assert [server.runs["k-5-seed1"][key] for key in ("project", "entity", "displayName")] == ["mine", "team", "first"]


def test_train_does_not_silence_the_callers_wandb(tiny, tmp_path):
    options = tiny | {"wandb.mode": "auto"}
    script = f"import iwae_dist, wandb; iwae_dist.train('reference', {options}); wandb.termlog('audible')"
    (tmp_path / "script.py").write_text(script)
    assert "audible" in run_script(["script.py"], cwd=tmp_path).stderr
