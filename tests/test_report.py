"""The HTML report."""

import os
import re
import shutil

import pytest
from helpers import DIGITS, call_cli, read_results, save_array, train_tiny

import iwae_dist
from iwae_dist import UserError, cli
from iwae_dist.presets import resolve_config
from iwae_dist.reports.runs import get_published_nll


def test_the_page_is_self_contained_and_keeps_text_as_text(tiny, tiny_run, tmp_path):
    odd = tmp_path / "<img src=x>$^$"
    iwae_dist.train("reference", tiny | {"out": odd, "notes": "<script>{{ 1 + 1 }}</script>"})
    (odd / "results.json").unlink()
    with (odd / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 5, "st')
    twin = shutil.copytree(tiny_run, tmp_path / "tiny")
    cli.run(["report", str(tiny_run), str(odd), str(twin), "--out", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;{{ 1 + 1 }}" in page and "&lt;img src=x&gt;$^$" in page and "<script" not in page
    assert page.count("unfinished") == 1 and str(twin) in page
    assert f"{read_results(tiny_run)['test_nll']:.2f} ± {read_results(tiny_run)['test_nll_se']:.2f}" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}


def test_non_run_directory_raises(tmp_path):
    with pytest.raises(UserError, match="is not a run directory"):
        cli.run(["report", str(tmp_path)])


@pytest.mark.parametrize(
    ("preset", "options", "nll"),
    [
        ("paper", {}, 84.78),
        ("paper-2layer", {"objective.name": "vae", "objective.k": 5}, 85.01),
        ("reference", {}, 85.54),
        ("mnist", {"objective.k": 5}, None),
        ("paper", {"objective.k": 6}, None),
        ("paper", {"eval.k": 500}, None),
        ("paper", {"data.binarize": "threshold"}, None),
        ("paper", {"data.name": "kmnist"}, None),
        ("paper", {"data.test_path": "mine.npy"}, None),
        ("paper", {"model.prior": "mixture"}, None),
        ("paper", {"model.widths": 400}, None),
        ("paper", {"model.context": True}, None),
        ("paper", {"model.covariance": "full"}, None),
        ("paper", {"model.likelihood": "gaussian"}, None),
        ("fast-2layer", {"model.likelihood": "bernoulli"}, 82.90),
    ],
)
def test_a_published_nll_needs_a_full_match(preset, options, nll):
    assert get_published_nll(resolve_config(preset, {"data.binarize": "dynamic"} | options)) == nll


@pytest.mark.parametrize("content", ["[1]", '{"id": 3}', "[" * 100_000], ids=["list", "object", "deep nesting"])
def test_another_programs_run_json_is_named(content, tiny, tmp_path):
    (tmp_path / "run.json").write_text(content)
    for call in (lambda: call_cli("report", tmp_path), lambda: iwae_dist.train("reference", tiny | {"out": tmp_path})):
        with pytest.raises(UserError, match=r"run\.json"):
            call()
    assert (tmp_path / "run.json").read_text() == content


def test_latin_1_file_name_and_parent_reach_the_report(tiny_run, tmp_path):
    path = save_array(tmp_path / os.fsdecode(b"caf\xe9.npy"), DIGITS[200:260])
    train_tiny(tmp_path / "run", path, init=tiny_run)
    call_cli("report", tmp_path / "run", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "caf" in page and f"from {tiny_run}" in page
