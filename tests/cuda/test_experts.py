"""Mixtures of experts: their recipes at their real size, and what splitting the experts saves on the wire."""

import pytest
import torch
from transformers import Qwen3MoeConfig

from forge_rl.sizing.expert_footprints import planned_load
from forge_rl.sizing.memory import USABLE
from forge_rl.sizing.traffic import wire_bytes_per_token
from forge_rl.sizing.workload import Workload
from forge_rl.system.hardware import Hardware
from tests import tiny
from tests.cuda import jobs
from tests.cuda.simulation import insert, ledger
from tests.cuda.test_trainer import check_generating, check_peak, step, sync

FULL = "qwen3_5_35b_a3b_full"
FSDP = "cluster.trainer.expert_parallel=1"


def workload(blueprint):
    longest = blueprint.plan.sequence_tokens - blueprint.config.new_tokens
    return Workload(blueprint.config, blueprint.size, longest, blueprint.engine, Hardware.of(jobs.CUDA))


def update(trainer, blueprint, rows, load=1):
    """Return the bytes that rank 0 sends in an update, with the reference's pass and the optimiser's step."""
    jobs.route(blueprint, load)
    ledger.restart()
    tiny.step(trainer, jobs.full_rows(blueprint, rows))
    return ledger.total("wire_bytes")


def wire_bytes(trainer, blueprint):
    """Return the bytes for each token of the recipe's step, and hold the plan's estimate against the count.

    Each further row adds what the second does. The step ends with the sync of the weights.
    """
    first = update(trainer, blueprint, rows=1)
    further = update(trainer, blueprint, rows=2) - first
    work = workload(blueprint)
    tokens = blueprint.plan.row_tokens
    assert wire_bytes_per_token(work, blueprint.plan) == pytest.approx(further / tokens, rel=0.02)
    ledger.restart()
    sync(trainer)
    rows = -(-work.step_tokens // (tokens * work.layout.shards))
    return (first + (rows - 1) * further + ledger.total("wire_bytes")) / (rows * tokens)


def check_against_fsdp(split_bytes, folder, *overrides, **model):
    torch.distributed.destroy_process_group()
    blueprint = jobs.blueprint(folder, FULL, FSDP, *overrides, **model)
    trainer, _, _ = jobs.build(blueprint)
    fsdp_bytes = wire_bytes(trainer, blueprint)
    print(f"{blueprint.plan.gathered_blocks} blocks stay gathered under FSDP")
    print(f"a token takes {split_bytes / 1e6:.1f} MB with split experts, and {fsdp_bytes / 1e6:.1f} without")
    assert split_bytes <= fsdp_bytes / 4


def test_split_experts_send_a_quarter_of_fsdps_bytes_and_have_room_for_a_busy_rank(tmp_path):
    insert("H100")
    model = Qwen3MoeConfig(num_hidden_layers=1, num_experts=256, vocab_size=256, head_dim=128)
    overrides = "compile=false", "cluster.trainer.gathered_blocks=0", "trainer.row_tokens=4608"
    blueprint = jobs.blueprint(tmp_path, FULL, *overrides, model=model)
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler, rows=1)
    even = ledger.peak_bytes
    update(trainer, blueprint, rows=1, load=planned_load(workload(blueprint), blueprint.size))
    planned = blueprint.plan.footprints["training"]
    assert 1.5 * even < ledger.peak_bytes <= planned.total() - planned["runtime"]
    check_against_fsdp(wire_bytes(trainer, blueprint), tmp_path, *overrides, model=model)


@pytest.mark.costly
def test_the_35b_trains_in_full_on_16_cards_with_a_quarter_of_fsdps_bytes(tmp_path):
    card = insert("H100")
    blueprint = jobs.blueprint(tmp_path, FULL)
    planned = blueprint.plan.footprints["training"]
    assert (blueprint.plan.fits, blueprint.config.cluster.trainer.workers) == (True, 16)
    trainer, _, compiler = jobs.build(blueprint)
    assert ledger.peak_bytes <= USABLE * card.total_memory  # in warm-up
    update(trainer, blueprint, rows=1)  # which makes Adam's state
    split_bytes = wire_bytes(trainer, blueprint)
    for load in (1, planned_load(workload(blueprint), blueprint.size)):
        update(trainer, blueprint, rows=2, load=load)
        check_peak(planned, card)
    update(trainer, blueprint, rows=2, load=16)  # a router that has collapsed onto one rank
    print(f"counted {ledger.peak_bytes / 2**30:.2f} GiB with every token on one rank")
    assert ledger.peak_bytes <= card.total_memory
    assert compiler.new_graphs() == 0
    check_generating(trainer, blueprint, card)
    check_against_fsdp(split_bytes, tmp_path, f"trainer.row_tokens={blueprint.plan.row_tokens}")


@pytest.mark.costly
@pytest.mark.parametrize("recipe", ["qwen3_5_35b_a3b", "gpt_oss_20b_lora"])
def test_a_recipe_that_adapts_experts_steps_within_its_plan(recipe, tmp_path):
    card = insert("H100")
    blueprint = jobs.blueprint(tmp_path, recipe)
    assert blueprint.plan.fits
    assert blueprint.size.trained_in_experts(blueprint.config.trainer.lora) > 0
    trainer, _, compiler = jobs.build(blueprint)
    jobs.route(blueprint, planned_load(workload(blueprint), blueprint.size))
    step(trainer, blueprint, compiler)
    print(blueprint.plan.choices, f"and {blueprint.plan.gathered_blocks} blocks gathered")
    check_peak(blueprint.plan.footprints["trainer"], card)
