"""LoRA on a base in NF4, against plain peft on the dequantised base."""

from contextlib import ExitStack

import pytest
import torch
from torch.nn.functional import linear

from forge_rl import compilation
from forge_rl.models import lora, nf4
from tests import tiny
from tests.training.test_lora import check_against_peft

to_nf4 = pytest.importorskip("torchao.quantization").to_nf4

LORA = {"rank": 4, "alpha": 8.0, "base": "nf4"}
SLOW = pytest.mark.slow


def rounded(weight):
    """NF4 by its definition."""
    levels = to_nf4(torch.ones(64), 64, 1).nf4
    blocks = weight.detach().reshape(-1, min(64, weight.shape[-1]))
    scales = blocks.abs().amax(1, keepdim=True)
    nearest = ((blocks / scales)[..., None] - levels).abs().argmin(-1)
    return (levels.bfloat16().float()[nearest] * scales).view_as(weight)


def dequantised_base(folder):
    model = tiny.plain(folder)
    for weight in lora.nf4_weights(model).values():
        weight.data = rounded(weight)
    return model


def test_a_weight_is_rounded_by_blocks_alike_in_any_precision_or_piece(monkeypatch):
    weight = torch.randn(6, 192, generator=torch.Generator().manual_seed(0)).bfloat16() / 50
    weight[1] = 0
    whole = nf4.quantise(weight, tiny.CPU)
    assert torch.equal(whole.dequantise(), rounded(weight.float()))
    assert not whole.dequantise()[1].any()
    assert whole.codes.nbytes + whole.scales.nbytes // 2 == nf4.stored_bytes(weight.shape, 2)
    for dtype in (torch.bfloat16, torch.float16):
        held = nf4.Quantised(whole.codes, whole.scales.to(dtype), whole.levels.to(dtype))
        assert torch.equal(held.dequantise(), whole.dequantise().to(dtype))
    monkeypatch.setattr(nf4, "_PIECE", 128)
    assert torch.equal(nf4.quantise(weight[3:], tiny.CPU).dequantise(), whole.dequantise()[3:])


def test_the_blocks_layers_and_experts_are_rounded_and_nothing_else():
    names = {name.split(".", 3)[-1] for name in lora.nf4_weights(tiny.model("qwen3_moe"))}
    attention = {f"self_attn.{x}_proj.weight" for x in "qkvo"}
    assert names == attention | {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@pytest.mark.parametrize(
    ("kind", "compile", "checkpointing", "targets"),
    [
        ("qwen2", False, False, ["q_proj"]),
        ("qwen3_moe", False, True, []),
        pytest.param("gpt2", False, False, [], marks=SLOW),
        pytest.param("qwen2", True, False, ["q_proj"], marks=SLOW),
        pytest.param("qwen3", True, True, [], marks=SLOW),
        pytest.param("qwen3_moe", True, True, [], marks=SLOW),
        pytest.param("gpt_oss", False, False, [], marks=SLOW),
        pytest.param("lfm2", False, False, [], marks=SLOW),
    ],
)
def test_gradient_sampler_and_reference_are_pefts_on_the_dequantised_base(
    kind, compile, checkpointing, targets, folder_of, tmp_path, aot_eager
):
    settings = {"lora": LORA | {"targets": targets}, "activation_checkpointing": checkpointing}
    model, trainer, _ = check_against_peft(folder_of(kind), compile, settings, tmp_path, dequantised_base)
    merged = dict(model.merge_and_unload().named_parameters())
    torch.testing.assert_close(dict(trainer.weights().items()), merged)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("qwen3", None),
        ("qwen3_moe", None),
        ("qwen3", "aot_eager_decomp_partition"),  # it has Inductor's choice of what to keep
        pytest.param("qwen3_moe", "aot_eager_decomp_partition", marks=SLOW),
    ],
)
def test_no_dequantised_weight_is_kept_for_backward(kind, backend, folder_of, monkeypatch):
    monkeypatch.setattr(compilation, "BACKEND", backend)
    folder = folder_of(kind, intermediate_size=448, moe_intermediate_size=112)
    sections = {"rewards": [], "rollout": None, "algorithm": {"name": "sft"}}
    settings = {"lora": LORA, "activation_checkpointing": False, "row_tokens": 384}
    _, trainer, _ = tiny.build(folder, backend is not None, trainer=settings, **sections)
    sizes = {weight.numel() for weight in lora.nf4_weights(tiny.plain(folder)).values()}
    kept = []

    def count(tensor):
        kept.append((tensor.dtype, tensor.numel(), tensor.shape))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        trainer.policy(tiny.rows(trainer, tiny.groups())[0].row)
    assert any(dtype == torch.uint8 for dtype, _, _ in kept)
    wide = [(size, shape) for dtype, size, shape in kept if dtype != torch.uint8 and 384 not in shape]
    assert not [shape for size, shape in wide if size in sizes or 2 * size == max(sizes)]


@SLOW
def test_inductor_computes_the_same_product():
    layer = torch.nn.Linear(128, 48, bias=False, dtype=torch.bfloat16)
    quantised = nf4.quantise(layer.weight.detach(), tiny.CPU)
    nf4.hold_in_nf4(layer, ("weight",))
    layer.load_state_dict(dict(zip(nf4.stored_names("weight"), quantised, strict=True)))
    inputs = torch.randn(16, 128, dtype=torch.bfloat16, requires_grad=True)
    outputs = torch.compile(layer, fullgraph=True)(inputs), linear(inputs, quantised.dequantise().bfloat16())
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), inputs)[0] for each in outputs))


@pytest.mark.vllm
@SLOW
def test_vllm_samples_from_the_rounded_base_also_where_no_adapter_is(folder_of):
    sections = {"rollout": {"engine": "vllm"}, "trainer": {"lora": LORA | {"targets": ["q_proj"]}}}
    with ExitStack() as cleanup:
        generator, _, _ = tiny.build(folder_of(), cleanup=cleanup, **sections)
        groups = tiny.sample(generator, tiny.prompts())
    assert tiny.sampler_gap(dequantised_base(folder_of()), groups) < 1e-4
    assert tiny.sampler_gap(tiny.plain(folder_of()), groups) > 0.05
