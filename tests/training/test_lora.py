import json
from contextlib import ExitStack

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import forge_rl
from forge_rl.compilation import Compiler
from forge_rl.errors import SetupError
from forge_rl.models.loading import Pretrained
from forge_rl.models.peft_layout import from_peft
from forge_rl.weights.saving import ModelWriter
from forge_rl.weights.starting_adapter import settings_of
from tests import tiny

LORA = {"rank": 4, "alpha": 8.0}


def base_of(trainer):
    return {n: p.detach().clone() for n, p in trainer.policy.named_parameters() if not p.requires_grad}


def in_peft(folder, trainer, output, load=tiny.plain):
    """Return the trainer's adapters as peft runs them, on the base that `load` gives."""
    ModelWriter(Pretrained(folder)).save_adapter(output, trainer.config.lora, (), trainer.master_weights())
    return PeftModel.from_pretrained(load(folder), output, is_trainable=True).eval()


def check_against_peft(folder, compile, settings, output, load=tiny.plain):
    """Compare the gradient, with a KL term, and the sampler. Return peft's model, trainer and compiler."""
    algorithm = {"kl_coef": 0.5, "max_importance_weight": None}
    generator, trainer, compiler = tiny.build(folder, compile, trainer=settings, algorithm=algorithm)
    tiny.perturb(trainer)
    model = in_peft(folder, trainer, output, load)
    base = load(folder)
    groups = tiny.groups()
    for group in groups:
        for completion, advantage in zip(group.completions, group.advantages, strict=True):
            logprobs = tiny.solo_logprobs(model, group.prompt, completion)
            d = tiny.solo_logprobs(base, group.prompt, completion).detach() - logprobs
            ((-advantage * logprobs + 0.5 * (d.exp() - d - 1)).mean() / 12).backward()
    trained = {n: p.grad for n, p in model.base_model.model.named_parameters() if p.requires_grad}
    expected = {name.replace(".default", ""): gradient for name, gradient in trained.items()}
    expected = from_peft(expected, settings_of(output), Pretrained(folder).skeleton)
    assert tiny.worst_relative_error(tiny.gradients(trainer, groups), expected) < 1e-4
    generator.load_weights(trainer.weights(), version=1)
    assert tiny.sampler_gap(model, tiny.sample(generator, tiny.prompts())) < 1e-4
    assert compiler.new_graphs() == 0
    return model, trainer, compiler


@pytest.mark.parametrize(
    ("kind", "compile", "checkpointing"),
    [("qwen3", True, True), ("gemma2", False, False), ("gpt2", False, True), ("lfm2", False, False)],
)
def test_the_gradient_is_pefts_and_the_reference_is_the_base(
    kind, compile, checkpointing, folder_of, tmp_path, aot_eager
):
    settings = {"lora": LORA, "activation_checkpointing": checkpointing, "minibatches": 2}
    *_, compiler = check_against_peft(folder_of(kind), compile, settings, tmp_path)
    assert {name: seen["compiled"] for name, seen in compiler.report().items()} == dict.fromkeys(
        ["generator", "trainer", "reference"], compile
    )


def test_there_is_one_base_and_it_has_no_master(folder_of):
    sections = {
        "trainer": {"lora": LORA | {"targets": ["q_proj"]}, "precision": "bf16"},
        "algorithm": {"kl_coef": 0.1},
    }
    generator, trainer, _ = tiny.build(folder_of(), **sections)
    assert sorted(trainer.optimizer.master) == [
        f"model.layers.{layer}.self_attn.q_proj.lora_{x}.weight" for layer in (0, 1) for x in "AB"
    ]
    assert {weight.dtype for weight in base_of(trainer).values()} == {torch.bfloat16}
    assert trainer.models["reference"].root is trainer.policy
    assert set(generator._engine._decoder.parameters()) == set(trainer.policy.parameters())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("engine", "compile"),
    [("torch", False), *(pytest.param("vllm", c, marks=pytest.mark.vllm) for c in (False, True))],
)
def test_syncs_arrive_whole_and_never_alter_the_base(engine, compile, tied, folder_of, tmp_path, aot_eager):
    folder = folder_of(tie_word_embeddings=tied)
    with ExitStack() as cleanup:
        sections = {
            "rollout": {"engine": engine},
            "trainer": {"lora": LORA, "activation_checkpointing": tied},
        }
        generator, trainer, _ = tiny.build(folder, compile, cleanup=cleanup, **sections)
        before = base_of(trainer)
        tiny.perturb(trainer)
        for version in range(20):
            generator.load_weights(trainer.weights(), version)
        groups = tiny.sample(generator, tiny.prompts())
    torch.testing.assert_close(base_of(trainer), before, rtol=0, atol=0)
    assert set(trainer.weights().keys()) == set(dict(tiny.plain(folder).named_parameters()))
    assert tiny.sampler_gap(in_peft(folder, trainer, tmp_path), groups) < 1e-4
    assert tiny.sampler_gap(tiny.plain(folder), groups) > 0.3


def test_merging_into_bf16_keeps_a_change_below_its_resolution(folder_of):
    _, trainer, _ = tiny.build(folder_of(), trainer={"lora": LORA, "precision": "bf16"})
    name, master = "model.layers.0.mlp.up_proj", trainer.optimizer.master
    base = dict(trainer.weights().items())[f"{name}.weight"].float()
    torch.testing.assert_close(base, tiny.plain(folder_of()).get_submodule(name).weight.bfloat16().float())
    master[f"{name}.lora_A.weight"].data.fill_(0.01)
    master[f"{name}.lora_B.weight"].data.fill_(0.001)
    change = dict(trainer.weights().items())[f"{name}.weight"].float() - base
    assert change.mean().item() == pytest.approx(8e-5, rel=0.15)
    assert ((base + 8e-5).bfloat16() - base).mean() < 3e-5  # what rounding to the nearest would keep


@pytest.mark.parametrize(
    "flags",
    [(False, False), *(pytest.param((c, not c), marks=pytest.mark.slow) for c in (False, True))],
    ids=str,
)
def test_a_run_saves_adapter_and_merged_model_and_resumes_under_either_flag(
    flags, folder_of, tmp_path, aot_eager
):
    def train(name, compile, steps):
        sections = {"trainer": {"lora": LORA, "lr": 1e-2}, "rewards": tiny.VARIED_REWARD}
        config = tiny.config(folder_of(), compile, steps=steps, output_dir=str(tmp_path / name), **sections)
        return forge_rl.train(config).folder

    train("run", flags[0], 1)
    run, whole = train("run", flags[1], 2), train("whole", False, 2)
    found, expected = (load_file(each / "adapter" / "adapter_model.safetensors") for each in (run, whole))
    assert tiny.worst_relative_error(found, expected) < 1e-2
    assert (
        json.loads((run / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"]
        == folder_of()
    )
    merged = PeftModel.from_pretrained(tiny.plain(folder_of()), run / "adapter").merge_and_unload()
    torch.testing.assert_close(tiny.plain(run / "model").state_dict(), merged.state_dict())
    assert not torch.equal(
        merged.model.layers[0].mlp.up_proj.weight, tiny.model().model.layers[0].mlp.up_proj.weight
    )
    assert not list(run.glob("checkpoints/*/model*"))


def test_an_unknown_target_lists_the_layers(folder_of):
    with pytest.raises(SetupError, match=r"no linear layer 'lm_head'. Choose from: q_proj, k_proj"):
        tiny.build(folder_of(), trainer={"lora": {"targets": ["lm_head"]}})


@pytest.mark.slow  # it needs Inductor
def test_compiled_sums_do_not_magnify_an_adapter_that_is_below_the_rounding():
    def add(residual, layer, adapter):
        return residual + (layer + adapter)

    residual, layer = (1 + torch.rand(2, 256, generator=torch.Generator().manual_seed(0))).bfloat16()
    adapter = torch.full_like(layer, 1e-5)
    scope = Compiler(True).scope("trainer")
    assert not torch.equal(scope.function(add, "fused")(residual, layer, adapter), residual + layer)
    rounded = scope.function(add, "rounded", has_adapters=True)
    assert torch.equal(rounded(residual, layer, adapter), residual + layer)
