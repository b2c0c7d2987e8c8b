"""Every example in the README and the manual, on small data."""

import re
import shlex
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import DIGITS, ROOT, call_cli, to_idx
from processes import find_free_port, run_cli
from wandb_stand_in import StandIn

from iwae_dist.presets import resolve_config

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
SHORT_RUN = ["--train.epochs=1", "--eval.k=2", "--eval.validation_k=1", "--wandb.mode=disabled"]
# test_config.py and test_runtime.py run the scripts themselves.
SCRIPT_COMMANDS = {"launch/train.sh": ["train"], "launch/grid.sh": ["grid"], "iwae-dist": []}
SKIPPED_PROGRAMS = ("source", "launch/test.sh")


def read_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def run_python_blocks(page):
    names = {}
    for block in read_blocks(page, "python"):
        exec(block, names)
    return names


def test_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = {page: run_python_blocks(page) for page in PAGES}
    assert all(weight.grad is not None for weight in pages["docs/custom-models.md"]["model"].parameters())
    names = pages["docs/reuse.md"]
    torch.testing.assert_close(names["pixel_means"], names["model"].decode(names["z"]).mean)
    assert pages["docs/tables.md"]["imputed"].notna().all(axis=None)


def test_yaml_example_extends_its_preset(tmp_path):
    (tmp_path / "mine.yaml").write_text(*read_blocks("docs/training.md", "yaml"))
    assert resolve_config(tmp_path / "mine.yaml") == resolve_config(
        "mnist", {"objective.k": 8, "train.epochs": 30, "out": "runs/mine"}
    )


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files and runs that the examples name. Its MNIST has 60 digits."""
    directory = tmp_path_factory.mktemp("examples")
    (raw := directory / "data/MNIST/raw").mkdir(parents=True)
    (raw / "train-images-idx3-ubyte").write_bytes(to_idx(DIGITS[:56]))
    (raw / "t10k-images-idx3-ubyte").write_bytes(to_idx(DIGITS[56:60]))
    for name in ("x", "examples", "mine"):
        np.save(directory / f"{name}.npy", DIGITS[60:120] > 127)
    (directory / "table.csv").write_text("a,b\n" + "".join(f"{i / 7:.2f},{i % 9 or ''}\n" for i in range(100)))
    for name in ("mnist", "k1", "k5", "k50"):
        options = [f"--data.root={directory}/data", f"--out={directory}/existing/{name}"]
        call_cli("train", "--config=reference", *SHORT_RUN, *options)
    return directory


def run_example(words, data_root, server):
    """The example's own words, followed by options that shorten it and keep it off the network."""
    if words[0] == "accelerate":
        *prefix, _, _ = words[: (start := words.index("iwae_dist") + 1)]
        # The last --num_processes counts.
        prefix = [sys.executable, "-m", "accelerate.commands.launch", *prefix[2:], "--num_processes=2"]
        args, prefix = words[start:], [*prefix, f"--main_process_port={find_free_port()}"]
    else:
        args, prefix = [*SCRIPT_COMMANDS[words[0]], *words[1:]], None
    if args[0] in ("train", "grid"):
        args += SHORT_RUN
        if "quickstart" in args:
            args += ["--data.name=mnist"]
        if "--data.path" not in args:
            args += [f"--data.root={data_root}"]
    run_cli(args, prefix=prefix, env=server.env)


@pytest.mark.parametrize("page", [page for page in PAGES if read_blocks(page, "sh")])
def test_shell_examples_run(page, example_files, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    monkeypatch.chdir(tmp_path)
    text = "".join(read_blocks(page, "sh"))
    if not re.search(r"launch/train.sh --config|launch/grid.sh", text):  # the page assumes earlier runs
        (tmp_path / "existing").rename(tmp_path / "runs")
    with StandIn() as server:
        for line in text.splitlines():
            if not line.startswith(SKIPPED_PROGRAMS):
                run_example(shlex.split(line, comments=True), tmp_path / "data", server)
        server.shutdown()
    for output in re.findall(r"--(?:out|scores) (\S+)", text):
        assert (tmp_path / output).exists()
