"""The plan for a mixture of experts. tests/cuda/test_experts.py holds it against counts."""

import pytest
import torch
from transformers import Qwen3MoeConfig

from forge_rl import load_config
from forge_rl.sizing.advice import node_layouts, shortfall
from forge_rl.sizing.memory import plan_memory
from forge_rl.sizing.row_length import shorter_rows
from forge_rl.sizing.size import ModelSize
from forge_rl.sizing.traffic import advised_split
from forge_rl.sizing.workload import Workload
from forge_rl.system.hardware import Hardware
from forge_rl.system.memory import GIB
from tests.sizing.test_memory import size_of

FULL = "qwen3_5_35b_a3b_full"
LORA = "qwen3_5_35b_a3b"
DEGREE = "cluster.trainer.expert_parallel"


def workload(recipe, *overrides, gigabytes=80, size=None):
    config = load_config(recipe, overrides)
    card = Hardware(torch.device("cuda"), gigabytes * GIB, True, 2048 * GIB)
    return Workload(config, size or size_of(config.model), 512, "vllm", card)


def trainer(*arguments, **settings):
    return next(iter(plan_memory(workload(*arguments, **settings)).footprints.values()))


def test_a_rank_gathers_only_its_own_experts_and_holds_what_fsdp_would():
    def gathered(degree, blocks):
        return trainer(FULL, f"{DEGREE}={degree}", f"cluster.trainer.gathered_blocks={blocks}")

    def one_block(degree):
        return gathered(degree, 1)["gathered layers"] - gathered(degree, 0)["gathered layers"]

    experts = 256 * 3 * 2048 * 512
    assert one_block(1) - one_block(16) == pytest.approx(2 * experts * 15 / 16, abs=2)
    assert gathered(1, 0)["optimiser"] == gathered(16, 0)["optimiser"]


def test_neither_tensor_parallelism_nor_more_shards_than_experts_divide_an_expert():
    size = ModelSize(Qwen3MoeConfig(num_hidden_layers=1, num_experts=8, num_experts_per_tok=2))
    experts = 8 * 3 * 2048 * 768

    def held(layout):
        return trainer("qwen3_8b", f"cluster.trainer={layout}", size=size)["master weights"] / 4

    dense = size.block_parameters - experts
    assert held("{shards:1,tensor_parallel:2}") == size.end_parameters + dense // 2 + experts
    assert held("{shards:32}") == pytest.approx((size.parameters - experts) / 32 + experts / 8, abs=2)


@pytest.mark.parametrize(
    ("recipe", "overrides", "degree"),
    [
        (FULL, [f"{DEGREE}=1"], 16),
        (FULL, [], 16),
        (LORA, [], 2),
        ("qwen3_8b", [], 1),
    ],
)
def test_the_advised_degree_sends_least(recipe, overrides, degree):
    work = workload(recipe, *overrides)
    assert advised_split(work, plan_memory(work)).degree == degree


def test_a_frozen_base_that_stays_gathered_needs_no_exchange():
    work = workload(LORA, f"{DEGREE}=4", gigabytes=180)
    assert advised_split(work, plan_memory(work)).degree == 1
    assert f"{DEGREE}=8" in node_layouts(work)["colocated"].overrides


def test_the_other_layout_has_a_degree_that_the_teacher_allows():
    size = ModelSize(Qwen3MoeConfig(num_hidden_layers=1, num_experts=16))
    size.teachers = [ModelSize(Qwen3MoeConfig(num_hidden_layers=1, num_experts=12))]
    assert f"{DEGREE}=4" in node_layouts(workload(LORA, size=size))["colocated"].overrides


def test_ranks_that_exchange_tokens_have_rows_of_one_length():
    """Where a projection follows the experts, as in Nemotron 3 Super, two exchanges have no set order."""
    assert shorter_rows(load_config(FULL, [f"{DEGREE}=1"]), 2560, 4608)
    assert shorter_rows(load_config(FULL), 2560, 4608) == ()


def test_split_experts_and_smaller_adapters_are_remedies():
    def remedies(*arguments, **settings):
        work = workload(*arguments, **settings)
        return shortfall(work, plan_memory(work))

    assert f"\n  {DEGREE}=2  # 16 GPUs" in remedies(FULL, f"{DEGREE}=1", gigabytes=60)
    wide = remedies("gpt_oss_20b_lora", "trainer.lora.rank=256")
    assert "trainer.lora.expert_rank=64  # 2 GPUs, changes the learning" in wide


def test_routes_take_memory_only_in_a_run_that_replays_them():
    replaying, plain = (
        plan_memory(workload(FULL, f"rollout.router_replay={on}")) for on in ("auto", "false")
    )
    tokens = 64 * (512 + 8 * 2048)
    on_card = 2 * 40 * 8 * tokens // 16
    assert replaying.footprints["training"]["routes"] == on_card
    # The driver, Ray and 8 ranks have a copy, and each of the node's two vLLMs has room for its cache's.
    assert replaying.main_memory["routes"] == 40 * 8 * (10 * tokens + 2 * 128 * 2560) + 8 * on_card
    assert not any(parts["routes"] for parts in (plain.main_memory, *plain.footprints.values()))


def test_main_memory_has_room_to_join_a_layers_experts():
    found = plan_memory(workload(LORA, "cluster=null", "trainer.lora.base=nf4")).main_memory
    assert found.total() == 3 * GIB + 12 * 256 * 1024 * 2048
    assert "joining experts" not in plan_memory(workload("qwen3_8b")).main_memory
