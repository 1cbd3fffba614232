"""With LoRA, a sync brings only what a generator lacks."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from forge_rl.config import load_config
from forge_rl.errors import RunError, SetupError
from forge_rl.models import lora
from forge_rl.models.loading import skeleton
from forge_rl.models.weights import export_weights
from forge_rl.recipe import resolve
from forge_rl.records import Prompt
from forge_rl.session import Session
from tests import families, tiny

EMBEDDING = "model.embed_tokens.weight"


@contextmanager
def started(folder, token_rows=(), longest_prompt=40, **sections):
    """A session whose generator has had its first weights."""
    with Session(resolve(tiny.config(folder, **sections)), longest_prompt) as session:
        session.prepare()
        session.blueprint = replace(session.blueprint, token_rows=token_rows)
        session.load_models()
        session.placement.send_weights()
        yield session


def change_adapters(trainer):
    tiny.perturb(trainer, 0.3)
    trainer.restore(list(trainer.master_weights()))  # from fp32 into the model


def gap(generator, trainer, prompts=None):
    sampled = tiny.sample(generator, prompts or tiny.prompts(longest=10))
    groups = [tiny.group(g.prompt, g.completions, [1.0] * 4) for g in sampled]
    logprobs = torch.tensor([p for g in groups for c in g.completions for p in c.tokens.logprobs])
    return (torch.cat(tiny.packed_logprobs(trainer, groups)) - logprobs).abs().mean().item()


def changed_in(trainer):
    return lora.changed_by_training(trainer.weights())


def sync(generator, trainer):
    """Return the names that were sent."""
    weights = lora.part_of(trainer.weights(), generator.lacking(changed_in(trainer)))
    generator.load_weights(weights, version=1)
    return {name for name, _ in weights.items()}


def layers(names):
    return {name.split(".")[-2] for name in names}


def test_a_lora_sync_of_the_35b_recipe_is_under_a_tenth_if_it_spares_the_experts():
    config = load_config("qwen3_5_35b_a3b", ["trainer.lora.experts=false", "trainer.lora.expert_rank=null"])
    model = skeleton(transformers.Qwen3_5MoeTextConfig())  # whose defaults are that model's
    plain = export_weights(model)
    lora.add_adapters(model, config.trainer.lora, torch.bfloat16)
    adapters = {name: lora.Adapter.of(layer) for name, layer in lora.adapted_layers(model).items()}
    changed = lora.changed_by_training(lora.Merged(export_weights(model), adapters))
    whole = 2 * sum(tensor.numel() for tensor in plain.values())
    sent = 2 * sum(plain[name].numel() for name in changed)
    assert (round(whole / 1e9, 1), round(sent / 1e9, 1)) == (69.3, 2.8)
    # The recipe adapts every linear layer, so vLLM has none to add for being fused with one.
    assert {name for name in plain if "proj" in name and ".experts." not in name} <= changed


def test_a_torch_replica_gets_the_adapted_layers_and_the_trained_rows(folder_of):
    trainer = {"lora": {"rank": 4, "targets": ["q_proj"]}}
    with started(folder_of(tie_word_embeddings=True), (7,), trainer=trainer) as session:
        replica = session.blueprint.generator(session.sampling, session.compiler, session)
        trainer = session.trainer
        assert sync(replica, trainer) == set(trainer.weights().keys())  # it is new
        change_adapters(trainer)
        assert gap(replica, trainer) > 0.3
        replica.sleep()
        assert layers(sync(replica, trainer)) == {"q_proj", "embed_tokens"}
        assert gap(replica, trainer) < 1e-4

        names = replica.lacking(changed_in(trainer))
        with pytest.raises(RunError, match=f"lacks or adds 1 tensors, such as {EMBEDDING}"):
            replica.load_weights(lora.part_of(trainer.weights(), names - {EMBEDDING}), version=2)
        assert sync(replica, trainer) == set(trainer.weights().keys())  # its last update failed


@pytest.mark.vllm
def test_vllm_follows_a_large_change_of_adapted_layers_and_shares_a_hybrids_prompt(tmp_path, monkeypatch):
    source = families.save(tmp_path, "qwen3_5_moe", wide=True)
    adapters = {"rank": 4, "targets": ["q_proj", "in_proj_qkv", "up_proj"], "experts": False}
    sections = {
        "rollout": {"engine": "vllm", "prompts_per_step": 8},
        "trainer": {"precision": "bf16", "lora": adapters},
    }
    with started(source, longest_prompt=100, **sections) as session:
        generator, trainer = session.generator, session.trainer
        for _ in range(2):
            change_adapters(trainer)
            assert gap(generator, trainer) > 0.3
            sent = sync(generator, trainer)
            assert layers(sent) == {*adapters["targets"], "k_proj", "v_proj", "in_proj_z", "gate_proj"}
            assert gap(generator, trainer) < 0.05

        engine = generator._engine._llm.llm_engine
        assert engine.vllm_config.cache_config.block_size > 100
        steps = []
        monkeypatch.setattr(engine, "step", lambda step=engine.step: steps.append(step()) or steps[-1])
        assert gap(generator, trainer, [Prompt(tuple(range(n, n + 90)), "") for n in range(8)]) < 0.05
        cached = sorted(report.num_cached_tokens for reports in steps for report in reports)
        assert cached == [0] * 8 + [80] * 24
        assert len(steps) <= 24 + 2  # the groups start together


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_vllm_gets_trained_rows_and_after_a_sleep_everything(tied, folder_of, monkeypatch):
    sections = {"rollout": {"engine": "vllm"}, "trainer": {"lora": {"rank": 4, "targets": ["down_proj"]}}}
    with started(folder_of(tie_word_embeddings=tied), (7,), **sections) as session:
        generator, trainer = session.generator, session.trainer
        change_adapters(trainer)
        assert layers(sync(generator, trainer)) == {"down_proj", "embed_tokens" if tied else "lm_head"}
        assert gap(generator, trainer) < 1e-4

        with monkeypatch.context() as patch:  # a CPU cannot sleep
            patch.setattr(generator._engine, "_asleep", ["weights", "kv_cache"])
            assert generator.lacking(changed_in(trainer)) == set(trainer.weights().keys())

        # Had vLLM's layers been misread, a part of a fused one would arrive, and the rest be zeroed.
        changed = {"model.layers.0.self_attn.q_proj.weight"}
        names = generator.lacking(changed)
        assert layers(names) == {"q_proj", "k_proj", "v_proj"}
        weights = lora.part_of(trainer.weights(), names)
        weights = SimpleNamespace(keys=weights.keys, items=lora.part_of(trainer.weights(), changed).items)
        with pytest.raises(RunError, match=r"those of model\.layers\.0\.self_attn\.qkv_proj"):
            generator.load_weights(weights, version=2)


@pytest.mark.vllm
def test_fp8_follows_the_trainer_and_a_reload_that_does_not_is_refused(folder_of, monkeypatch):
    from forge_rl.engines.vllm_worker import WorkerExtension

    sections = {
        "rollout": {"engine": "vllm", "precision": "fp8"},
        "trainer": {"precision": "bf16", "lora": {"rank": 4, "targets": ["q_proj", "up_proj"]}},
    }
    load = WorkerExtension.load_policy

    def with_old_scales(worker, weights):
        scales = [each for name, each in worker.get_model().named_parameters() if "scale" in name]
        old = [each.clone() for each in scales]
        missing = load(worker, weights)
        for scale, value in zip(scales, old, strict=True):
            scale.data.copy_(value)
        assert worker.get_model().model.layers[0].mlp.down_proj.weight.dtype == torch.float8_e4m3fn
        return missing

    with Session(resolve(tiny.config(folder_of(initializer_range=0.1), **sections))) as session:
        session.start()
        generator, trainer = session.generator, session.trainer
        with monkeypatch.context() as patch:
            patch.setattr(WorkerExtension, "load_policy", with_old_scales)
            with pytest.raises(SetupError, match="does not follow the trainer") as refusal:
                session.publish(version=0)
        assert refusal.value.key == "rollout.precision"
        generator.load_weights(trainer.weights(), version=0)
        session.publish(version=0)
        change_adapters(trainer)
        assert gap(generator, trainer) > 0.5
        session.publish(version=1)
        assert 0.02 < gap(generator, trainer) < 0.2


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("name", "stack"),
    [
        ("qwen3_moe", "down_proj"),
        *(
            pytest.param(name, "gate_up_proj", marks=pytest.mark.slow)
            for name in ("qwen3_5_moe", "qwen3_vl_moe", "gemma4_moe", "gpt_oss")
        ),
    ],
)
def test_vllm_follows_a_large_change_in_the_adapters_of_experts(name, stack, tmp_path, monkeypatch):
    from forge_rl.engines.vllm_worker import WorkerExtension

    load = WorkerExtension.load_policy

    def with_sinks(worker, weights):  # which the CPU build loses in a whole reload
        missing = load(worker, weights)
        for key, tensor in weights.items():
            if key.endswith(".sinks"):
                worker.get_model().model.layers[int(key.split(".")[2])].attn.sinks.data.copy_(tensor)
        return [each for each in missing if each != "those of OAIAttention"]

    monkeypatch.setattr(WorkerExtension, "load_policy", with_sinks)
    adapters = {"rank": 4, "alpha": 8.0, "targets": [f"experts.{stack}"]}
    sections = {"rollout": {"engine": "vllm"}, "trainer": {"precision": "bf16", "lora": adapters}}
    with started(families.save(tmp_path, name, wide=True), **sections) as session:
        generator, trainer = session.generator, session.trainer
        for _ in range(2):
            change_adapters(trainer)
            before = gap(generator, trainer)
            assert layers(sync(generator, trainer)) - {"self_attn"} == {"experts"}  # those are the sinks
            after = gap(generator, trainer)
            assert after < min(0.05, before / 5)
