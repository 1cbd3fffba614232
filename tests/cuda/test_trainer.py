"""The trainers of the bundled GPU recipes, at their real size."""

import inspect
import re
import zlib
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers

from forge_rl.errors import SetupError
from forge_rl.models.split_experts import in_shares, is_split
from forge_rl.models.weights import TOKEN_ROWS, full_tensor, local_tensor
from forge_rl.sizing.memory import USABLE
from forge_rl.weights import transfer
from tests import tiny
from tests.cuda import jobs
from tests.cuda.simulation import insert, ledger
from tests.published import qwen3


def step(trainer, blueprint, compiler, rows=2, change=lambda completion: completion):
    """Only the end of a pass, and an exchange of tokens, may wait for the card. Returns the metrics."""
    layout = blueprint.config.cluster and blueprint.config.cluster.trainer
    exchanges = rows * blueprint.size.experts.layers if layout and layout.expert_parallel > 1 else 0
    groups = [
        replace(group, completions=tuple(map(change, group.completions)))
        for group in jobs.full_rows(blueprint, rows)
    ]
    trainer.optimizer.zero_grad()
    ledger.restart()
    data = tiny.data(trainer, groups)
    assert sum(ledger.waits.values()) <= 1 + exchanges  # for the reference's log-probs of all the rows
    ledger.restart()
    batches = trainer.packer.batches(data)
    trainer.backward(batches, trainer.loss)
    assert (len(batches), ledger.waits.total()) == (rows, exchanges), ledger.waits
    trainer.optimizer.step(1e-6)
    del batches
    ledger.restart()  # now with Adam's state
    metrics = tiny.step(trainer, groups)
    assert compiler.new_graphs() == 0
    return metrics


def check_peak(planned, card):
    """The simulation has no vLLM, whose workspace the plan counts as `runtime`."""
    ratio = (planned.total() - planned["runtime"]) / ledger.peak_bytes
    print(f"counted {ledger.peak_bytes / 2**30:.2f} GiB; the plan is {ratio - 1:+.1%} above")
    assert 1 <= ratio <= 1.12
    assert ledger.peak_bytes <= USABLE * card.total_memory


def test_the_main_job_fills_its_card_and_repeats_no_work(tmp_path):
    card = insert("H100")
    blueprint = jobs.blueprint(tmp_path, "qwen3_8b")
    size, plan = blueprint.size, blueprint.plan
    trainer, _, compiler = jobs.build(blueprint)
    assert step(trainer, blueprint, compiler)["perf/mfu"] > 0
    check_peak(plan.footprints["trainer"], card)
    assert (plan.activation_checkpointing, plan.gathered_blocks, plan.keeps_logits) == (False, 36, True)
    # Each row passes forward through policy and reference, and backward once.
    assert (ledger.count("attention forward"), ledger.count("attention backward")) == (4 * 36, 2 * 36)
    # That is 8 operations for each weight and token. So it is in the head, as the row's logits are kept.
    head = size.vocabulary * size.hidden
    needed = 2 * (8 * size.block_parameters * plan.row_tokens + 8 * head * 4096)
    assert ledger.total("flops") == pytest.approx(needed, rel=1e-3)
    # Three quarters of each model arrive once, in bf16. As much of the gradient leaves at each row, in fp32.
    assert ledger.total("wire_bytes") == pytest.approx(0.75 * size.parameters * (2 * 2 + 2 * 4), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "recipe", "phase"),
    [
        pytest.param("H100", "qwen3_32b", "trainer", marks=pytest.mark.costly),
        pytest.param("RTX3090", "qwen3_0_6b", "training", marks=pytest.mark.costly),
    ],
)
def test_a_recipe_steps_within_its_plan(name, recipe, phase, tmp_path):
    card = insert(name)
    blueprint = jobs.blueprint(tmp_path, recipe)
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    check_peak(blueprint.plan.footprints[phase], card)
    assert not blueprint.plan.activation_checkpointing


@pytest.mark.costly
def test_lora_and_the_torch_engine_share_a_small_card(tmp_path):
    card = insert("RTX4090")
    blueprint = jobs.blueprint(tmp_path, "qwen3_8b_lora")
    trainer, engine, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    check_peak(blueprint.plan.footprints["training"], card)
    ledger.restart()
    tiny.generate(engine, [r for n in range(8) for r in tiny.requests([n] * 256, 8, 2)])
    check_peak(blueprint.plan.footprints["generating"], card)
    assert (compiler.report()["generator"]["cuda_graphs"], compiler.new_graphs()) == (1, 0)


@pytest.mark.parametrize(
    "overrides",
    [
        ["qwen3_32b", "trainer.precision=fp8"],
        ["llama3_8b", "trainer.lora.rank=16", "cluster.trainer.replicas=2", "cluster.trainer.shards=2"],
        ["qwen3_8b", "compile=false", "trainer.activation_checkpointing=true"],
    ],
    ids=["FP8 and tensor parallelism", "LoRA on replicas", "eager and recomputing"],
)
def test_other_settings_step_within_their_plan(overrides, tmp_path):
    insert("H100")
    blueprint = jobs.blueprint(tmp_path, *overrides, layers=3)
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    assert ledger.peak_bytes <= blueprint.plan.footprints["trainer"].total()
    # Seven matrices a block. Each takes part in two forward products and two backward ones.
    assert ledger.count("_scaled_mm") == (2 * 3 * 7 * 4 if "trainer.precision=fp8" in overrides else 0)


def test_tokens_that_were_sampled_under_a_grammar_step_within_the_plan(tmp_path):
    insert("H100")
    blueprint = jobs.blueprint(tmp_path, "qwen3_0_6b", "episodes.agent=mine.agents:run", layers=2)
    trainer, _, compiler = jobs.build(blueprint)
    masks = [zlib.compress(bytes([byte]) * (blueprint.size.vocabulary // 8)) for byte in (3, 7)]

    def constrained(completion):
        tokens = completion.tokens
        return replace(completion, tokens=tokens.constrained(masks[n % 2] for n in range(len(tokens))))

    step(trainer, blueprint, compiler, change=constrained)
    assert ledger.peak_bytes <= blueprint.plan.footprints["training"].total()


@pytest.mark.parametrize(
    "overrides",
    [
        ["qwen3_0_6b_sft", "trainer.optimizer.name=muon"],
        ["qwen3_0_6b_dpo", "trainer.lora.rank=16"],
        ["qwen3_0_6b_distill", "cluster.trainer.shards=2"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_the_other_methods_step_within_their_plan(overrides, tmp_path):
    insert("H100")
    if "distill" in overrides[0]:
        qwen3(4096, 12288, 3, 32, tied=False).save_pretrained(tmp_path / "teacher")
        overrides = [*overrides, f"algorithm.teacher='{tmp_path}/teacher'"]
    blueprint = jobs.blueprint(tmp_path, *overrides, layers=3)
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    planned = next(iter(blueprint.plan.footprints.values()))
    print(f"the plan is {(planned.total() - planned['runtime']) / ledger.peak_bytes - 1:+.1%} above")
    assert ledger.peak_bytes <= planned.total() - planned["runtime"]


def test_trained_rows_of_tokens_step_on_shards_within_the_plan(tmp_path):
    insert("H100")
    overrides = ["trainer.lora.rank=16", "cluster.trainer.shards=2"]
    blueprint = jobs.blueprint(tmp_path, "qwen3_0_6b_sft", *overrides, layers=2)
    trainer, _, compiler = jobs.build(replace(blueprint, token_rows=tuple(range(151643, 151649))))
    step(trainer, blueprint, compiler)
    rows = [weight for name, weight in trainer.optimizer.master.items() if name.endswith(TOKEN_ROWS)]
    assert [tuple(weight.shape) for weight in rows] == [(6, blueprint.size.hidden)]
    assert ledger.peak_bytes <= blueprint.plan.footprints["trainer"].total()


@pytest.mark.costly
def test_the_colocated_recipe_fits_in_each_phase(tmp_path):
    card = insert("H100")
    blueprint = jobs.blueprint(tmp_path, "qwen3_8b_colocated")
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    check_peak(blueprint.plan.footprints["training"], card)
    assert (blueprint.plan.offload, blueprint.plan.sequences) == (False, blueprint.plan.sequences_wanted)
    check_generating(trainer, blueprint, card)


def sync(trainer):
    """Send the weights as a rank does, to a generator that copies each bucket."""
    taken = []
    link = transfer.Link.__new__(transfer.Link)
    link.send = lambda bucket: (taken.clear(), taken.append(bucket.clone()))
    cast = (tensor.bfloat16() for _, tensor in trainer.weights().items())
    pieces = (p for each in cast for p in (in_shares(each) if is_split(each) else [full_tensor(each)]))
    transfer.send(transfer.numbered(pieces), [link])


def check_generating(trainer, blueprint, card):
    """vLLM is stood in for by tensors of the sizes that it is given, and by the copies that it takes."""
    planned = blueprint.plan.footprints["generating"]
    sizes = planned["generator's weights"], blueprint.plan.kv_cache_bytes
    engine = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    ledger.restart()
    sync(trainer)
    check_peak(planned, card)
    del engine


def test_the_optimiser_leaves_the_card_and_comes_back(tmp_path):
    card = insert("H100")
    overrides = "cluster.trainer.offload=true", "algorithm.kl_coef=0"
    blueprint = jobs.blueprint(tmp_path, "qwen3_8b_colocated", *overrides, layers=2)
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    before = ledger.live_bytes
    trainer.optimizer.offload()
    assert before - ledger.live_bytes == pytest.approx(
        blueprint.plan.footprints["training"]["optimiser"], rel=0.01
    )
    assert "optimiser" not in blueprint.plan.footprints["generating"]
    weights, _ = trainer.own_shards()
    assert local_tensor(weights["lm_head.weight"].to("cpu", copy=True)).is_cpu  # as a checkpoint copies it
    tiny.step(trainer, jobs.full_rows(blueprint, 1))
    assert ledger.live_bytes == pytest.approx(before, rel=0.01)
    assert ledger.peak_bytes <= USABLE * card.total_memory


@pytest.mark.costly
def test_sequences_of_131072_tokens_train_on_one_node(tmp_path):
    card = insert("H100")
    blueprint = jobs.blueprint(tmp_path, "llama3_8b_long")
    assert (blueprint.plan.row_tokens, blueprint.plan.fits) == (131072, True)
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    check_peak(blueprint.plan.footprints["training"], card)
    check_generating(trainer, blueprint, card)


def test_each_doubling_of_context_parallel_nearly_halves_the_activations(tmp_path):
    insert("H100")
    kept = []
    for ranks in (1, 2, 4, 8):
        overrides = [
            f"cluster.trainer={{shards:{8 // ranks},context_parallel:{ranks}}}",
            "algorithm.kl_coef=0",
        ]
        overrides += [
            "rollout.max_new_tokens=32256",
            "trainer={row_tokens:32768,activation_checkpointing:false}",
        ]
        blueprint = jobs.blueprint(tmp_path, "llama3_8b_long", *overrides, layers=2)
        trainer, _, _ = jobs.build(blueprint)
        (batch,) = tiny.rows(trainer, jobs.full_rows(blueprint, 1))
        with trainer.layout.keeping_gathered(trainer.policy, blueprint.plan.gathered_blocks):
            trainer.policy(batch.row)  # so that the gathered weights are there already
            before = ledger.live_bytes
            outputs = trainer.policy(batch.row)
            kept.append(ledger.live_bytes - before)
        del outputs
        torch.distributed.destroy_process_group()
    print("activations fall by", [round(more / less, 2) for more, less in pairwise(kept)])
    assert all(more / less >= 1.7 for more, less in pairwise(kept))


def test_a_handle_of_cuda_ipc_crosses_as_json(monkeypatch):
    """No simulation has a driver's handles, so this holds our calls against those of torch's own sharing."""
    insert("H100")
    values, opened = (3, b"\x00\xffhandle", 512, 1024, b"/counter", 7, b"event", True), []
    data = torch.empty(512, dtype=torch.uint8, device="cuda")
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda _: values)
    monkeypatch.setattr(
        torch.UntypedStorage, "_new_shared_cuda", lambda *a: opened.append(a) or data.untyped_storage()
    )
    with transfer.share(data) as handle:
        taken = transfer.take(handle, 512, "cuda")
    assert (opened, taken.shape, taken.is_cuda) == ([(0, *values[1:])], data.shape, True)
    source = inspect.getsource(torch.multiprocessing.reductions)
    given = re.search(r"\(([\w\s,]+)\) = storage._share_cuda_", source)[1]
    needed = re.search(r"storage_cls._new_shared_cuda\(([\w\s,]+)\)", source)[1]
    assert given.replace("storage_", "").split() == needed.replace("storage_", "").split()
    assert len(given.split()) == len(values)


def test_compiled_blocks_keep_half_of_what_eager_ones_do(tmp_path):
    insert("H100")
    kept = {}
    for flag in ("true", "false"):
        overrides = f"compile={flag}", "cluster=null", "algorithm.kl_coef=0"
        blueprint = jobs.blueprint(tmp_path, "qwen3_8b", *overrides, layers=4)
        trainer, _, _ = jobs.build(blueprint)
        (batch,) = tiny.rows(trainer, jobs.full_rows(blueprint, 1))
        trainer.policy.head.keeps_logits = False
        before = ledger.live_bytes
        outputs = trainer.policy(batch.row)
        kept[flag] = ledger.live_bytes - before
        del outputs
    print(f"compiled blocks keep {1 - kept['true'] / kept['false']:.0%} less")
    assert 0.3 < kept["true"] / kept["false"] < 0.55


@pytest.mark.costly
def test_a_t4_trains_and_samples_in_fp16_with_8_bit_moments(tmp_path):
    insert("T4")
    with pytest.raises(SetupError, match="cannot compute in bf16"):
        jobs.blueprint(tmp_path, "qwen3_0_6b", "trainer.precision=bf16")
    with pytest.raises(SetupError, match="heads of 512 numbers"):
        jobs.blueprint(tmp_path, "qwen3_0_6b", model=transformers.Qwen3Config(head_dim=512), layers=1)
    overrides = "rollout.engine=torch", "trainer.optimizer.name=adamw_8bit", "algorithm.kl_coef=0"
    blueprint = jobs.blueprint(tmp_path, "qwen3_0_6b", *overrides, layers=1)
    trainer, engine, compiler = jobs.build(blueprint)
    assert step(trainer, blueprint, compiler)["loss_scale"] > 1
    assert blueprint.dtype == torch.float16
    state = sum(tensor.nbytes for tensor in trainer.optimizer.state().values())
    assert state / blueprint.size.parameters == pytest.approx(2.125, abs=0.001)
    assert len(tiny.generate(engine, tiny.requests([1, 2], 1, 3))[0].token_ids) == 3
    assert (compiler.report()["generator"]["cuda_graphs"], compiler.new_graphs()) == (1, 0)
