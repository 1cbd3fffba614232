"""LoRA on stacked experts, against peft's `target_parameters`."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import forge_rl
from forge_rl.algorithms.datum import rollout_data
from forge_rl.commands.stored_policy import StoredPolicy
from forge_rl.config import LoraConfig, stored_recipe
from forge_rl.errors import SetupError
from forge_rl.models import lora
from forge_rl.models.expert_adapters import check_adaptable, target_stacks
from forge_rl.models.expert_products import run_experts
from forge_rl.models.experts import expert_layers
from forge_rl.models.loading import Pretrained, skeleton
from forge_rl.models.merging import merge_stack
from forge_rl.models.peft_layout import from_peft
from forge_rl.recipe import resolve
from forge_rl.runs import resuming
from forge_rl.runs.earlier_defaults import with_defaults_of
from forge_rl.runs.identity import Identity
from forge_rl.sizing.size import ModelSize
from forge_rl.weights.starting_adapter import settings_of
from forge_rl.weights.starting_point import whole_model
from tests import families, tiny
from tests.engines.test_sync import change_adapters, gap

LORA = {"rank": 4, "alpha": 8.0}
FILE = "adapter_model.safetensors"
TOKENS = torch.arange(24)[None]
slow = pytest.mark.slow


def saved_model(name, folder):
    """Return the folder of a tiny mixture, and a function that loads it as a user of transformers would."""
    if name == "mixtral":
        source = tiny.save(folder, name, num_local_experts=4, intermediate_size=24)
        return source, lambda: tiny.plain(source)
    changes = {}
    if name == "nemotron_h":
        changes = {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 16}
        changes |= families.DS_MOE
    source = families.save(folder, name, **changes)
    return source, lambda: families.plain(name, source)


def logprobs_in(model, groups):
    return torch.cat([tiny.solo_logprobs(model, g.prompt, c) for g in groups for c in g.completions])


def assert_scores_like(trainer, model, role="policy"):
    groups = tiny.groups(count=1)
    found = torch.tensor(trainer.forward(rollout_data(groups), role))
    torch.testing.assert_close(found, logprobs_in(model, groups).detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "adapters", "compile"),
    [
        ("qwen3_moe", {}, False),
        ("gpt_oss", {"expert_rank": 3}, False),
        ("nemotron_h", {"targets": ["up_proj"]}, False),
        pytest.param("gpt_oss", {"expert_rank": 3}, True, marks=slow),
        pytest.param("qwen3_moe", {"targets": ["down_proj"]}, False, marks=slow),
        *(
            pytest.param(name, {}, False, marks=slow)
            for name in ("qwen3_5_moe", "qwen3_vl_moe", "mixtral", "deepseek_v3", "glm4_5", "gemma4_moe")
        ),
        *(pytest.param(name, {}, False, marks=slow) for name in ("granite4_h", "nemotron_h")),
    ],
    ids=str,
)
def test_peft_loads_the_adapter_and_has_its_logprobs_and_gradient(
    name, adapters, compile, tmp_path, aot_eager
):
    source, plain = saved_model(name, tmp_path / "model")
    sections = {
        "trainer": {"lora": LORA | adapters, "activation_checkpointing": compile, "minibatches": 2},
        "algorithm": {"kl_coef": 0.5, "max_importance_weight": None},
    }
    generator, trainer, compiler = tiny.build(source, compile, **sections)
    assert any(".experts.lora_A." in key for key in trainer.optimizer.master)
    counted = ModelSize(Pretrained(source).config, trainer.config.lora).trained(trainer.config.lora)
    assert counted >= sum(p.numel() for p in trainer.optimizer.master.values()) > 0.8 * counted
    assert not any(".router." in key or ".gate." in key for key in trainer.optimizer.master)
    tiny.perturb(trainer)
    trainer.save_adapter(tmp_path)
    model = peft.PeftModel.from_pretrained(plain(), tmp_path, is_trainable=True).eval()
    base = plain()
    assert_scores_like(trainer, model)
    assert_scores_like(trainer, base, "reference")

    groups = tiny.groups(count=1)
    for completion, advantage in zip(groups[0].completions, groups[0].advantages, strict=True):
        logprobs = tiny.solo_logprobs(model, groups[0].prompt, completion)
        d = tiny.solo_logprobs(base, groups[0].prompt, completion).detach() - logprobs
        ((-advantage * logprobs + 0.5 * (d.exp() - d - 1)).mean() / 4).backward()
    parameters = model.base_model.model.named_parameters()
    trained = {key.replace(".default", ""): p.grad for key, p in parameters if p.requires_grad}
    expected = from_peft(trained, settings_of(tmp_path), Pretrained(source).skeleton)
    assert tiny.worst_relative_error(tiny.gradients(trainer, groups), expected) < 1e-4

    generator.load_weights(trainer.weights(), version=1)
    if name != "gemma4_moe":  # whose own class reads a sampled image token as padding
        assert tiny.sampler_gap(model, tiny.sample(generator, tiny.prompts(1))) < 1e-4
    assert compiler.new_graphs() == 0
    merged = model.merge_and_unload().state_dict()
    for weights in trainer.weights(), StoredPolicy(str(tmp_path)).weights(torch.float32, None):
        found = dict(weights.items())
        torch.testing.assert_close(found, {key: merged[key] for key in found}, check_dtype=False)


@pytest.mark.parametrize(
    ("given", "stacks"),
    [
        ({}, {"gate_up_proj", "down_proj"}),
        ({"experts": False}, set()),
        ({"targets": ["q_proj"]}, set()),
        ({"targets": ["shared_expert.up_proj"]}, set()),
        ({"targets": ["q_proj"], "experts": True}, {"gate_up_proj", "down_proj"}),
        ({"targets": ["q_proj", "gate_proj", "up_proj", "down_proj"]}, {"gate_up_proj", "down_proj"}),
        ({"targets": ["experts.down_proj"]}, {"down_proj"}),
    ],
)
def test_targets_decide_which_stacks_are_adapted(given, stacks):
    model = skeleton(transformers.Qwen2MoeConfig(num_hidden_layers=1))
    config = LoraConfig(**given)
    assert {name.rpartition(".")[2] for name in target_stacks(model, config)} == stacks
    lora.target_layers(model, config)  # which refuses a target that names nothing


def test_what_cannot_be_adapted_is_refused_by_name():
    llama4 = skeleton(transformers.Llama4TextConfig(num_hidden_layers=1))
    with pytest.raises(SetupError, match="llama4_text model have code of their own") as refusal:
        check_adaptable(llama4, LoraConfig())
    assert refusal.value.key == "trainer.lora.experts"
    check_adaptable(llama4, LoraConfig(experts=False))
    with pytest.raises(SetupError, match="no stacked experts"):
        check_adaptable(skeleton(transformers.LlamaConfig(num_hidden_layers=1)), LoraConfig(expert_rank=2))
    with pytest.raises(ValueError, match="has no effect"):
        LoraConfig(experts=False, expert_rank=2)


def test_experts_that_take_no_adapters_stay_frozen_unless_the_recipe_asks_for_them(folder_of):
    source = folder_of("llama4_text", num_local_experts=4, intermediate_size_mlp=32)
    config = resolve(tiny.config(source, trainer={"lora": LORA})).config
    assert stored_recipe(config)["trainer"]["lora"]["experts"] is False
    for asked in {"experts": True}, {"expert_rank": 2}:
        with pytest.raises(SetupError, match="code of their own"):
            tiny.build(source, trainer={"lora": LORA | asked})


def test_experts_may_have_a_width_that_the_grouped_kernel_does_not_take(folder_of):
    source = folder_of("qwen3_moe", moe_intermediate_size=22)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, experts_implementation="eager")
    _, trainer, _ = tiny.build(source, trainer={"lora": LORA})
    assert_scores_like(trainer, model)
    gradients = tiny.gradients(trainer, tiny.groups(count=1))
    assert all(each.any() for name, each in gradients.items() if ".experts.lora_B" in name)


def test_bf16_keeps_a_change_of_experts_that_is_below_its_resolution(folder_of):
    _, trainer, _ = tiny.build(folder_of("qwen3_moe"), trainer={"lora": LORA, "precision": "bf16"})
    experts = expert_layers(trainer.policy.model)[0]
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(2048, 64, generator=random), torch.rand(2048, 4, generator=random)
    weights, indices = inputs[1].topk(2)

    def change(dtype, size):
        with torch.no_grad():
            for b in experts.lora_B.values():
                b.copy_(size * torch.randn(b.shape, generator=random.manual_seed(1)))
            arguments = experts.to(dtype), inputs[0].to(dtype), indices, weights.to(dtype)
            with lora.adapters_off([experts]):
                before = run_experts(*arguments).float()
            return (run_experts(*arguments).float() - before).flatten()

    rounded = change(torch.bfloat16, 5e-5)
    exact = change(torch.float32, 5e-5)
    assert float(rounded @ exact / (exact @ exact)) == pytest.approx(1, abs=0.15)


def test_an_expert_is_merged_alike_in_any_slice_of_its_stack():
    random = torch.Generator().manual_seed(0)
    stack, left, right = (torch.randn(4, *each, generator=random) for each in ((8, 16), (8, 2), (2, 16)))
    whole = merge_stack(stack.bfloat16(), left, right, 1e-3, "stack", first=0)
    assert torch.equal(
        merge_stack(stack[2:].bfloat16(), left[2:], right[2:], 1e-3, "stack", first=2), whole[2:]
    )


def one_by_one(source, folder, layers):
    """Save an adapter as peft did while each expert had linear layers. Return the model with it merged in."""
    weights = load_file(f"{source}/model.safetensors")
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for key, weight in weights.items():
        if key.split(".")[-2] in layers:
            a = torch.randn(4, weight.shape[1], generator=random) / 10
            b = torch.randn(len(weight), 4, generator=random) / 10
            layer = "base_model.model." + key.removesuffix(".weight")
            tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
            weights[key] = weight + 2 * b @ a
    peft.LoraConfig(r=4, lora_alpha=8, target_modules=layers, base_model_name_or_path=source).save_pretrained(
        folder
    )
    save_file(tensors, folder / FILE)
    merged = shutil.copytree(source, folder.parent / "merged")
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    return transformers.AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "layers", "rank"),
    [
        ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"], 8),
        pytest.param("mixtral", ["w1", "w2", "w3"], 8, marks=slow),
        pytest.param("qwen3_moe", ["up_proj"], 4, marks=slow),
        pytest.param("nemotron_h", ["up_proj", "down_proj"], 4, marks=slow),
        pytest.param("deepseek_v3", ["gate_proj", "up_proj", "down_proj"], 8, marks=slow),
    ],
)
def test_an_adapter_of_single_experts_is_trained_further(name, layers, rank, tmp_path):
    source, plain = saved_model(name, tmp_path / "model")
    expected = one_by_one(source, tmp_path / "adapter", layers)
    sections = {"trainer": {"lora": LORA | {"targets": layers}}, "algorithm": {"kl_coef": 0.1}}
    _, trainer, _ = tiny.build(tmp_path / "adapter", **sections)
    assert trainer.config.lora.rank_of_experts == rank
    trainer.save_adapter(tmp_path)
    tiny.perturb(trainer)
    assert_scores_like(trainer, expected, "reference")
    again = peft.PeftModel.from_pretrained(plain(), tmp_path)
    torch.testing.assert_close(again(TOKENS).logits, expected(TOKENS).logits, atol=1e-4, rtol=0)


def test_pefts_adapter_of_a_lower_rank_and_another_scale_is_trained_further(folder_of, tmp_path, caplog):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"], init_lora_weights=False)
    settings = replace(settings, target_parameters=stacks, rank_pattern=dict.fromkeys(stacks, 1))
    model = peft.get_peft_model(tiny.plain(folder_of("qwen3_moe")), settings)
    settings.init_lora_weights = True
    model.save_pretrained(tmp_path)
    adapters = LORA | {"targets": ["q_proj"], "experts": True}
    _, trainer, _ = tiny.build(tmp_path, trainer={"lora": adapters})
    assert trainer.config.lora.expert_rank == 1
    assert_scores_like(trainer, model)
    config = tiny.config(tmp_path, trainer={"lora": adapters | {"experts": False}})
    assert resolve(config, merge=False).model.adapter is None
    assert "needs trainer.lora.experts=true" in caplog.text


def in_older_layout(source, folder, stacks, flipped, grouped, **settings):
    """Save adapters of the last layer's experts. Return the model with them merged, as their authors did."""
    model = tiny.plain(source)
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for index, name in enumerate(reversed(stacks)):
        stack = model.get_parameter(f"model.layers.1.mlp.experts.{name}").data
        count, outputs, inputs = stack.mT.shape if flipped else stack.shape
        a = torch.randn(count, 2, inputs, generator=random) / 5
        b = torch.randn(count, outputs, 2, generator=random) / 5
        stack += 2 * ((b @ a).mT if flipped else b @ a)
        wrapper = "base_model.model.model.layers.1.mlp.experts" + ".base_layer" * index
        tensors[f"{wrapper}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{wrapper}.lora_B.weight"] = b.permute((1, 0, 2) if grouped else (1, 2, 0)).flatten(1)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / FILE)
    settings |= {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "fan_in_fan_out": False, "target_modules": []}
    settings["target_parameters"] = [f"1.mlp.experts.{name}" for name in stacks]
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": source}))
    return model


BOTH = ["gate_up_proj", "down_proj"]  # of which the first is square, as in OLMoE
UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}


@pytest.mark.filterwarnings("ignore:Unexpected keyword arguments")
@pytest.mark.parametrize(
    ("stacks", "flipped", "grouped", "settings"),
    [
        (BOTH[:1], True, False, {"peft_version": "0.18.1"}),
        (BOTH, False, True, UNSLOTH | {"lora_B_layout": "grouped_by_expert"}),
        pytest.param(BOTH[:1], False, False, {"peft_version": "0.19.0"}, marks=slow),
        pytest.param(BOTH, True, False, {}, marks=slow),
        pytest.param(BOTH, True, True, UNSLOTH | {"lora_B_layout": "grouped_by_expert"}, marks=slow),
        pytest.param(BOTH, False, False, UNSLOTH | {"lora_B_layout": "rank_major"}, marks=slow),
    ],
)
def test_an_older_layout_is_trained_further_and_merged_as_it_was_trained(
    stacks, flipped, grouped, settings, folder_of, tmp_path, monkeypatch
):
    monkeypatch.setattr("forge_rl.weights.starting_point.cached_assets_path", lambda *_, **__: tmp_path)
    expected = in_older_layout(folder_of("qwen3_moe"), tmp_path, stacks, flipped, grouped, **settings)
    config = tiny.config(tmp_path, trainer={"lora": {"rank": 2, "alpha": 4.0, "targets": BOTH}})
    assert resolve(config).model.adapter
    trained = dict(StoredPolicy(str(tmp_path)).weights(torch.float32, None).items())
    torch.testing.assert_close(trained, expected.state_dict())
    torch.testing.assert_close(
        tiny.plain(whole_model(str(tmp_path)).name).state_dict(), expected.state_dict()
    )


def test_unsloths_experts_in_an_unknown_order_are_refused(folder_of, tmp_path):
    in_older_layout(folder_of("qwen3_moe"), tmp_path, BOTH, False, True, **UNSLOTH)
    for adapters in None, {"rank": 2, "alpha": 4.0}:
        with pytest.raises(SetupError, match="set lora_B_layout"):
            resolve(tiny.config(tmp_path, trainer={"lora": adapters}))


@pytest.mark.parametrize(
    ("name", "gains_experts"), [("qwen3_moe", True), pytest.param("gemma4_moe", False, marks=slow)]
)
def test_an_adapter_without_experts_is_trained_further(name, gains_experts, tmp_path):
    """Gemma 4's has adapters in the routers, which it can keep only while the experts have none."""
    source, plain = saved_model(name, tmp_path / "model")
    _, first, _ = tiny.build(source, trainer={"lora": LORA | {"experts": False}})
    tiny.perturb(first)
    (tmp_path / "adapter").mkdir()
    first.save_adapter(tmp_path / "adapter")
    _, trainer, _ = tiny.build(tmp_path / "adapter", trainer={"lora": LORA})
    assert (trainer.optimizer.master.keys() > first.optimizer.master.keys()) == gains_experts
    assert_scores_like(trainer, peft.PeftModel.from_pretrained(plain(), tmp_path / "adapter"))


def test_a_run_that_a_release_began_adapts_no_experts(folder_of):
    config = tiny.config(folder_of("qwen3_moe"), trainer={"lora": LORA})
    stored = Identity(stored_recipe(config), first_format=2)
    stored.recipe["trainer"]["lora"] = LORA | {"targets": []}
    resumed = with_defaults_of(stored, config)
    assert not resumed.trainer.lora.experts
    assert "trainer.lora.experts" not in resuming.forbidden_changes(stored, resumed)
    assert "trainer.lora.experts" in resuming.forbidden_changes(stored, config)


@slow
@pytest.mark.parametrize(
    ("adapters", "trainer"),
    [
        ({"base": "nf4", "expert_rank": 3}, {"precision": "bf16", "activation_checkpointing": True}),
        ({"rank": 16}, {"precision": "fp16", "optimizer": {"name": "adamw_8bit"}}),
        ({}, {"optimizer": {"name": "muon"}}),
    ],
    ids=["nf4", "fp16 and 8 bits", "muon"],
)
def test_a_run_trains_its_experts_exports_them_and_resumes_exactly(adapters, trainer, folder_of, tmp_path):
    def train(name, steps):
        sections = {"trainer": {"lora": LORA | adapters, "lr": 1e-2} | trainer, "rewards": tiny.VARIED_REWARD}
        config = tiny.config(folder_of("qwen3_moe"), steps=steps, output_dir=str(tmp_path / name), **sections)
        return forge_rl.train(config).folder

    train("run", 1)
    run = train("run", 2)
    found, expected = (load_file(each / "adapter" / FILE) for each in (run, train("whole", 2)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert all(tensor.any() for name, tensor in found.items() if ".experts." in name)
    assert len(json.loads((run / "adapter/adapter_config.json").read_text())["target_parameters"]) == 4
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer.get("precision"), torch.float32)
    stored = dict(StoredPolicy(str(run / "adapter")).weights(dtype, None).items())
    exported = tiny.plain(run / "model").state_dict()
    torch.testing.assert_close(stored, exported, atol=0.01, rtol=0, check_dtype=False)


@slow
def test_through_inductor_in_bf16_an_odd_rank_on_nf4_has_the_eager_gradient(folder_of):
    def built(compile):
        adapters = LORA | {"expert_rank": 3, "base": "nf4"}
        trainer = {"lora": adapters, "precision": "bf16", "activation_checkpointing": True}
        source = folder_of("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=4)  # so none is rerouted
        generator, trainer, compiler = tiny.build(source, compile, trainer=trainer)
        change_adapters(trainer)
        assert gap(generator, trainer) < 0.05
        gradients = tiny.gradients(trainer, tiny.groups())
        assert compiler.new_graphs() == 0
        return gradients

    assert tiny.worst_relative_error(built(True), built(False)) < 0.1
