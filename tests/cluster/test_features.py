"""The optional features on a private Ray, against the same run in one process."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import forge_rl
from tests import features, tiny
from tests.training.test_end_tokens import LORA, TURN, base_model, sft

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("private_ray", "aot_eager")]


def slow(*values, vllm=False):
    return pytest.param(*values, marks=[pytest.mark.slow, *[pytest.mark.vllm] * vllm])


@pytest.mark.parametrize(
    ("names", "layout", "compile", "engine"),
    [
        ("reinforce_pp+lora+episodes+model", {"shards": 2}, True, "torch"),
        slow("sft", {"shards": 2, "tensor_parallel": 2}, True, None),
        slow("sft+muon", {"replicas": 2}, False, None),
        slow("dpo+adapters", {"shards": 2}, True, None),
        slow("rloo+nf4", {"shards": 2}, True, "torch"),
        slow("distill", {"shards": 2}, True, "torch"),
        slow("rloo+images+train_vision", {"shards": 2}, False, "torch"),
        slow("gspo+agent", {"shards": 2}, False, "torch"),
        slow("rloo+partial+python", {"shards": 2}, False, "torch"),
        slow("moe+episodes+partial", {"shards": 2}, False, "torch"),
        slow("dapo+own+mix", {"replicas": 2}, False, "torch"),
        slow("gspo+lora", {"shards": 2, "tensor_parallel": 2}, True, "torch"),
        slow("dr_grpo+lora+episodes+partial", {"shards": 2}, False, "vllm", vllm=True),
        slow("rloo+images+train_vision", {"shards": 2}, False, "vllm", vllm=True),
    ],
)
def test_a_cluster_run_equals_the_run_in_one_process(names, layout, compile, engine, tmp_path):
    def train(name, compile=False, **changes):
        changes |= {"trainer": {"activation_checkpointing": compile}}
        changes |= {"rollout": {"engine": engine}} if engine else {}
        return forge_rl.train(
            features.config(names, tmp_path, compile, output_dir=str(tmp_path / name), **changes)
        ).folder

    def rows(run, pattern):
        return [json.loads(line) for line in next(run.glob(pattern)).read_text().splitlines()]

    spread, alone = train("spread", compile, cluster={"trainer": layout, "timeout": 300.0}), train("alone")
    if engine:
        found, expected = ([row["completion"] for row in rows(run, "rollouts/*")] for run in (spread, alone))
        assert found == expected
    for found, expected in zip(rows(spread, "metrics.jsonl"), rows(alone, "metrics.jsonl"), strict=True):
        for key in {
            "loss",
            "grad_norm",
            "kl",
            "reward/mean",
            "eval/loss",
            "dpo/margin",
            "distill/kl",
            "moe/rerouted",
            "compile/new_graphs",
        } & set(expected):
            assert found[key] == pytest.approx(expected[key], rel=1e-2, abs=1e-5), key
    first = load_file(Path(features.config(names, tmp_path).model, "model.safetensors"))
    found, expected = (
        {n: w - first[n] for n, w in load_file(run / "model" / "model.safetensors").items() if "proj" in n}
        for run in (spread, alone)
    )
    assert tiny.worst_relative_error(found, expected) < 2e-2
    reports = [json.loads((run / "compile.json").read_text()) for run in (spread, alone)]
    assert {name: seen["compiled"] for name, seen in reports[0].items()} == dict.fromkeys(reports[1], compile)
    if "lora" in names or "nf4" in names:  # and one process takes the shards' checkpoint up
        assert rows(train("spread", steps=4), "metrics.jsonl")[-1]["step"] == 4


@pytest.mark.parametrize(
    ("layout", "tied"), [slow({"shards": 2}, True), slow({"shards": 2, "tensor_parallel": 2}, False)]
)
def test_shards_train_the_row_of_a_token_as_one_process_does(layout, tied, tmp_path):
    model = base_model(tmp_path / "base", tie_word_embeddings=tied)
    name = "model.embed_tokens.weight" if tied else "lm_head.weight"

    def change(folder, **sections):
        trainer = {"lora": LORA, "lr": 1e-3, "batch_size": 2}
        config = sft(model, tmp_path, steps=3, trainer=trainer, output_dir=str(tmp_path / folder), **sections)
        run = forge_rl.train(config).folder
        return load_file(run / "model/model.safetensors")[name] - load_file(model / "model.safetensors")[name]

    spread = change("spread", cluster={"trainer": layout, "timeout": 300.0})
    assert spread.any(1).nonzero().flatten().tolist() == [TURN]
    assert tiny.worst_relative_error({name: spread}, {name: change("alone")}) < 1e-2


@pytest.mark.slow
@pytest.mark.vllm
def test_a_split_vllm_gives_the_routes_that_the_trainer_would_choose(tmp_path):
    cluster = {"generator": {"tensor_parallel": 2}, "timeout": 300.0}
    changes = {"rollout": {"engine": "vllm"}, "cluster": cluster}
    model = tiny.save(tmp_path / "split", "qwen3_moe", moe_intermediate_size=64, num_key_value_heads=2)
    config = features.config("moe", tmp_path, steps=2, model=model, output_dir=f"{tmp_path}/run", **changes)
    assert forge_rl.train(config).metrics["moe/rerouted"] == 0
