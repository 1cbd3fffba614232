import pytest
import torch
from transformers import Glm4MoeConfig, Qwen3VLMoeConfig

from forge_rl.blueprint import Blueprint
from forge_rl.errors import SetupError
from forge_rl.recipe import resolve
from forge_rl.system.hardware import Hardware
from forge_rl.training.mesh import tensor_parallel_plan
from tests import tiny

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 8}


def test_a_plan_that_leaves_out_the_norms_of_heads_is_refused():
    """On two ranks, each of those norms would get half of its gradient."""
    assert tensor_parallel_plan(Glm4MoeConfig(**SMALL, use_qk_norm=False), 2)
    with_norms = [
        Glm4MoeConfig(**SMALL, use_qk_norm=True),
        Qwen3VLMoeConfig(text_config=SMALL, vision_config={"depth": 1}),
    ]
    for config in with_norms:
        with pytest.raises(SetupError, match="cannot be split this way"):
            tensor_parallel_plan(config, 2)


def test_a_split_that_cuts_a_block_of_8_bit_moments_is_refused_from_the_config_alone(tmp_path):
    tiny.model(intermediate_size=48).config.save_pretrained(tmp_path)

    def plan(tensor_parallel, lora=None):
        trainer = {"optimizer": {"name": "adamw_8bit"}, "lora": lora}
        cluster = {"trainer": {"tensor_parallel": tensor_parallel}}
        recipe = resolve(tiny.config(tmp_path, trainer=trainer, cluster=cluster))
        return Blueprint.of(recipe, 40, "torch", Hardware.of(tiny.CPU))

    assert plan(1)
    assert plan(2, {"rank": 4, "targets": ["o_proj", "up_proj"]})
    for lora in (None, {"rank": 4}):
        with pytest.raises(SetupError, match="leaves rows of 24 numbers"):
            plan(2, lora)


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="every degree is refused")
def test_a_degree_of_expert_parallelism_that_cannot_work_is_refused_from_the_configs_alone(tmp_path):
    tiny.model().config.save_pretrained(tmp_path / "dense")
    for experts in (4, 6):
        tiny.model("qwen3_moe", num_experts=experts).config.save_pretrained(tmp_path / str(experts))

    def plan(model, teacher=None, **layout):
        sections = {"cluster": {"trainer": {"shards": 4, "expert_parallel": 4} | layout}}
        if teacher:
            sections |= {"algorithm": {"name": "distill", "teacher": str(tmp_path / teacher)}, "rewards": []}
        recipe = resolve(tiny.config(tmp_path / model, **sections))
        return Blueprint.of(recipe, 40, "torch", Hardware.of(tiny.CPU))

    assert plan("4", "dense", shards=2, context_parallel=2)
    for models, layout, reason in [
        (["dense"], {}, "no stacked experts"),
        (["6"], {}, "has 6 experts"),
        (["4", "6"], {}, "teacher.*has 6 experts"),
        (["4"], {"shards": 6}, "must divide `shards`"),
        (["4"], {"tensor_parallel": 2}, "does not work with `tensor_parallel`"),
    ]:
        with pytest.raises((SetupError, ValueError), match=reason):
            plan(*models, **layout)
