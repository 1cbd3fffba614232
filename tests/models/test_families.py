"""Current families of models, from a published checkpoint through training and back to one."""

import json
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import forge_rl
from forge_rl.cli import main
from forge_rl.config import LoraConfig
from forge_rl.errors import SetupError
from forge_rl.models import lora as adapters
from forge_rl.models.experts import expert_layers
from forge_rl.models.loading import Pretrained
from forge_rl.sizing.size import ModelSize
from tests import families, tiny

# One for each kind of layer. The other families differ from these in little, so their tests are slow ones.
KINDS = ["qwen3_5", "nemotron_h", "lfm2", "gemma4_e2b", "gemma4_moe", "gpt_oss"]
IN_VLLM = ["qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "gemma3_4b", "gemma4_31b", "gemma4_moe"]
IN_VLLM += ["ministral3", "nemotron_h", "granite4_h"]
MULTIMODAL = [name for name, (_, settings) in families.FAMILIES.items() if "vision_config" in settings]


def each_family(case, label, quick):
    """The case for every family. It is a slow test for those that are not in `quick`."""
    return [
        pytest.param(name, *case, marks=[] if name in quick else [pytest.mark.slow], id=f"{name}-{label}")
        for name in families.FAMILIES
    ]


def tensors(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "lora"),
    each_family([None], "full", ["qwen3_5_moe"]) + each_family([{"rank": 2}], "LoRA", []),
)
def test_it_trains_resumes_is_evaluated_and_comes_back_as_published(name, lora, tmp_path):
    source = families.save(tmp_path / "source", name)

    def train(output, steps):
        sections = {
            "rewards": tiny.VARIED_REWARD,
            "trainer": {"lr": 1e-2, "lora": lora},
            "rollout": {"max_new_tokens": 12},
            "eval": {"holdout": 4, "every": 1},
            "checkpoint": {"every": 1},
        }
        config = tiny.config(source, output_dir=str(tmp_path / output), steps=steps, **sections)
        return forge_rl.train(config)

    train("resumed", 1)
    (run, last), (resumed, _) = train("run", 2), train("resumed", 2)
    assert (last["rollout/logprob_gap"] < 1e-4, last["grad_norm"] > 0) == (True, True)
    before, after = tensors(source), tensors(run / "model")
    torch.testing.assert_close(tensors(resumed / "model"), after, rtol=0, atol=0)
    assert {key: t.shape for key, t in after.items()} == {key: t.shape for key, t in before.items()}
    changed = {key for key in before if not torch.equal(before[key].float(), after[key].float())}
    assert changed
    assert not [key for key in changed if any(part in key for part in ("vis", "audio", "mtp", "modal"))]
    assert json.loads((run / "model/config.json").read_text())["architectures"] == [
        families.FAMILIES[name][0]
    ]
    assert (run / "model/preprocessor_config.json").exists() == (name in MULTIMODAL)

    tokens = torch.arange(20)[None]
    logits = families.plain(name, run / "model")(tokens).logits
    assert (logits - families.plain(name, source)(tokens).logits).abs().max() > 1e-2
    if lora:
        adapted = peft.PeftModel.from_pretrained(families.plain(name, source), run / "adapter")
        torch.testing.assert_close(adapted(tokens).logits, logits, atol=1e-4, rtol=0)
    model = run / "adapter" if lora else run
    assert (
        main(["eval", "--config", str(run / "config.yaml"), f"model='{model}'", f"--output={tmp_path}/e"])
        == 0
    )
    (summary,) = json.loads((tmp_path / "e/summary.json").read_text())["sets"].values()
    assert summary["reward"] == pytest.approx(last["eval/reward"])


def test_mambas_output_layer_takes_no_adapter(tmp_path):
    model = Pretrained(families.save(tmp_path, "nemotron_h")).skeleton
    with pytest.raises(SetupError, match="Mamba's fused kernel"):
        adapters.add_adapters(model, LoraConfig(targets=["out_proj"]), torch.float32)
    adapters.add_adapters(model, LoraConfig(), torch.float32)
    kinds = {name.rpartition(".")[2] for name in adapters.adapted_layers(model)}
    assert "in_proj" in kinds
    assert "out_proj" not in kinds


def up_to_a_placeholder(group):
    """Gemma 4's whole model reads a sampled placeholder as padding, where its language model does not."""

    def cut(tokens):
        return tokens.first(1 + sum(1 for _ in takewhile(lambda token: not 300 <= token <= 302, tokens.ids)))

    return replace(group, completions=tuple(replace(c, tokens=cut(c.tokens)) for c in group.completions))


def check_packed_rows(name, folder, compile, checkpointing):
    tiny.skip_unless_it_packs(name)
    if compile and name in ("gemma4_moe", "gpt_oss") and not tiny.has_transformers("5.23"):
        pytest.skip("experts compile in fp32 from transformers 5.23")
    source, groups = families.save(folder, name), tiny.groups()
    sections = {
        "algorithm": {"max_importance_weight": None},
        "trainer": {"activation_checkpointing": checkpointing},
    }
    generator, trainer, compiler = tiny.build(source, compile, **sections)
    assert len(tiny.rows(trainer, groups)) <= 3  # for 12 sequences, as they share their prompts
    model = families.plain(name, source)
    pairs = [(g.prompt, c, a) for g in groups for c, a in zip(g.completions, g.advantages, strict=True)]
    solo = [tiny.solo_logprobs(model, prompt, completion) for prompt, completion, _ in pairs]
    torch.stack([-a * each.mean() for each, (_, _, a) in zip(solo, pairs, strict=True)]).mean().backward()
    logprobs, gradients = tiny.packed_logprobs(trainer, groups), tiny.gradients(trainer, groups)
    assert (torch.cat(logprobs) - torch.cat(solo)).abs().max() < 1e-4
    expected = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    assert tiny.worst_relative_error(gradients, expected) < 1e-4

    first, *others = groups[0].completions
    edited = tiny.completion([(token + 1) % 256 for token in first.tokens.ids])
    again = tiny.packed_logprobs(trainer, [replace(groups[0], completions=(edited, *others)), *groups[1:]])
    # In the trainer, an expert rounds by its share of the row. Timing never changes a row, so runs repeat.
    torch.testing.assert_close(again[1:], logprobs[1:], atol=2e-6 if expert_layers(model) else 0, rtol=0)
    assert not torch.equal(again[0], logprobs[0])
    assert tiny.sampler_gap(model, map(up_to_a_placeholder, tiny.sample(generator, tiny.prompts()))) < 1e-4
    assert (compiler.report()["trainer"]["compiled"], compiler.new_graphs()) == (compile, 0)


@pytest.mark.parametrize(
    ("name", "compile", "checkpointing"),
    each_family([False, False], "eager", KINDS) + each_family([True, True], "compiled", ["qwen3_5"]),
)
def test_packed_sequences_stay_apart_and_have_transformers_gradients(
    name, compile, checkpointing, tmp_path, aot_eager
):
    check_packed_rows(name, tmp_path, compile, checkpointing)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_so_they_do_through_inductor(name, tmp_path):
    check_packed_rows(name, tmp_path, True, False)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_no_tower_is_loaded_and_every_name_is_the_published_classes(name, tmp_path):
    source = families.save(tmp_path, name)
    own = dict(tiny.build(source)[1].weights())
    whole = families.plain(name, source).state_dict()
    assert not [key for key in own if "vis" in key or "audio" in key]
    torch.testing.assert_close(own, {key: whole[key] for key in own}, rtol=0, atol=0)


def check_vllm_follows(name, folder):
    source = families.save(folder, name, wide=True)
    with ExitStack() as cleanup:
        sections = {"rollout": {"engine": "vllm"}, "trainer": {"precision": "bf16"}}
        generator, trainer, _ = tiny.build(source, cleanup=cleanup, **sections)

        def gap():
            groups = [
                tiny.group(g.prompt, g.completions, [1.0] * 4) for g in tiny.sample(generator, tiny.prompts())
            ]
            sampled = torch.tensor([p for g in groups for c in g.completions for p in c.tokens.logprobs])
            return (torch.cat(tiny.packed_logprobs(trainer, groups)) - sampled).abs().mean().item()

        assert gap() < 0.05
        tiny.perturb(trainer)
        assert gap() > (0.15 if name == "granite4_h" else 0.3)  # Granite divides its logits by 6
        generator.load_weights(trainer.weights(), version=1)
        assert gap() < 0.05


@pytest.mark.vllm
@pytest.mark.parametrize(
    "name", ["qwen3_5", "gemma4_e2b", "lfm2", *(pytest.param(n, marks=pytest.mark.slow) for n in IN_VLLM)]
)
def test_vllm_follows_a_large_change(name, tmp_path):
    check_vllm_follows(name, tmp_path)


@pytest.mark.vllm
def test_vllm_follows_the_experts_of_gpt_oss_and_a_lost_weight_is_noticed(tmp_path, monkeypatch):
    """The CPU build loses the sinks in a reload, so they are copied here. The official wheel loads them."""
    from forge_rl.engines.vllm_worker import WorkerExtension

    load = WorkerExtension.load_policy

    def with_sinks(worker, weights):
        assert load(worker, weights) == ["those of OAIAttention"]
        for number, layer in enumerate(worker.get_model().model.layers):
            layer.attn.sinks.data.copy_(weights[f"model.layers.{number}.self_attn.sinks"])
        return []

    monkeypatch.setattr(WorkerExtension, "load_policy", with_sinks)
    check_vllm_follows("gpt_oss", tmp_path)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_it_is_planned_from_its_config_alone(name, tmp_path):
    source = families.save(tmp_path / "source", name)
    size = ModelSize(Pretrained(source).config)
    whole = families.plain(name, source)
    assert size.parameters + size.tower_parameters == whole.num_parameters()
    Path(source, "model.safetensors").unlink()
    plan = ["plan", "--config", "qwen3_8b", f"model='{source}'", "rollout.max_new_tokens=128"]
    assert main(plan) == 0


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        *((name, 0, "It fits") for name in ("qwen3", "gemma3_4b", "smollm3", "ministral3")),
        *((name, 2, "cannot be split this way") for name in ("qwen3_5", "gpt_oss", "phi4_mini")),
        ("gemma4_31b", 2, "num_key_value_heads is 1"),
    ],
)
def test_tensor_parallelism_is_planned_or_refused_by_name(name, status, words, tmp_path, capsys):
    overrides = [f"model='{families.save(tmp_path, name)}'", "rollout.max_new_tokens=128"]
    assert main(["plan", "--config", "qwen3_8b", *overrides, "cluster.trainer.tensor_parallel=2"]) == status
    output = capsys.readouterr()
    assert words in output.out + output.err
    assert ("cluster.trainer.tensor_parallel" in output.err) == bool(status)
