"""Runs that release 0.2 stored after step 2 of 4, and the weights with which that release ended them.

Never write tests/format_2 again: it stands for what users have on their disks.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import forge_rl
from forge_rl.commands.report import write_report
from forge_rl.config import Config
from forge_rl.errors import SetupError

FORMAT_2 = Path(__file__).parent / "format_2"
COMPARED = ("step", "reward/mean", "tokens/completion", "eval/reward", "eval/loss", "episodes/failed")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "stored"))


def recipe_of(name):
    """As its owner wrote it, who left `on_error` and the limits of lengths at their defaults."""
    recipe = json.loads(Path(name, "run.json").read_text())["recipe"]
    for reward in recipe["rewards"]:
        del reward["on_error"]
    recipe["data"].pop("max_tokens", None)
    (recipe.get("episodes") or {}).pop("max_reply_tokens", None)
    return recipe


def compared_metrics(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{name: row[name] for name in COMPARED if name in row} for row in rows]


def assert_ends_as_it_did(name):
    assert compared_metrics(name) == [
        pytest.approx(row, abs=1e-4) for row in compared_metrics(f"expected/{name}")
    ]
    found = load_file(f"{name}/model/model.safetensors")
    torch.testing.assert_close(found, load_file(f"expected/{name}/model.safetensors"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["plain", "environment", "agent", "sft", "sharded"])
def test_a_run_of_format_2_resumes_with_its_own_holdout_order_and_samples_in_flight(name):
    forge_rl.train(Config(**recipe_of(name) | {"cluster": None}))
    assert_ends_as_it_did(name)
    identity = json.loads(Path(name, "run.json").read_text())
    assert (identity["format"], identity["first_format"], identity["finished"]) == (3, 2, 4)
    if name == "sft":
        assert identity["recipe"]["data"]["max_tokens"] == 2048
    if name == "environment":
        assert identity["recipe"]["episodes"]["max_reply_tokens"] == 256


def test_it_resumes_again_from_the_checkpoint_that_it_then_writes():
    config = Config(**recipe_of("agent"))
    forge_rl.train(config, on_step=lambda metrics: False)
    forge_rl.train(config)
    assert_ends_as_it_did("agent")


@pytest.mark.parametrize("name", ["mixture_sft", "mixture_lora"])
def test_a_mixture_goes_on_without_replay_a_balancing_loss_or_adapted_experts(name):
    """Its config asks for the loss. The run with LoRA has partial rollouts in flight."""
    config = Config(**recipe_of(name))
    seen = []
    forge_rl.train(config, on_step=lambda metrics: seen.append(metrics) or False)
    forge_rl.train(config, on_step=seen.append)
    assert_ends_as_it_did(name)
    assert not any({"moe/rerouted", "moe/balancing_loss"} & metrics.keys() for metrics in seen)


def test_an_sft_run_keeps_the_default_rate_and_length_with_which_it_began():
    recipe = recipe_of("sft")
    stored = json.loads(Path("sft/run.json").read_text())
    stored["recipe"]["trainer"]["lr"] = 1e-6
    Path("sft/run.json").write_text(json.dumps(stored))
    del recipe["trainer"]["lr"], recipe["steps"], recipe["data"]["epochs"]
    seen = []
    forge_rl.train(Config(**recipe), on_step=lambda metrics: seen.append(metrics) or False)
    assert [(metrics["step"], metrics["lr"]) for metrics in seen] == [(3, 1e-6)]
    assert json.loads(Path("sft/run.json").read_text())["steps"] == 100
    recipe["trainer"]["lr"] = 2e-5
    with pytest.raises(SetupError, match=r"trainer.lr: 1e-06 -> 2e-05"):
        forge_rl.train(Config(**recipe))


def test_other_tokens_of_the_same_rows_are_refused():
    stored = json.loads(Path("sft/run.json").read_text())
    Path("sft/run.json").write_text(json.dumps(stored | {"data": "other tokens"}))
    with pytest.raises(SetupError, match="another tokenizer"):
        forge_rl.train(Config(**recipe_of("sft")))


def test_its_report_opens():
    assert "What is" in write_report([Path("plain"), Path("environment")]).read_text()


@pytest.mark.cluster
@pytest.mark.slow
def test_a_sharded_run_of_format_2_resumes_on_shards():
    forge_rl.train(Config(**recipe_of("sharded")))
    assert_ends_as_it_did("sharded")
