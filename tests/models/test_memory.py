import re
from pathlib import Path

import pytest
import torch
from transformers import Qwen3Config

from forge_rl import load_config
from forge_rl.errors import SetupError
from forge_rl.models.hardware import Hardware
from forge_rl.models.loading import load_model_config
from forge_rl.models.memory import GIB, ModelSize, plan_memory
from tests import tiny

CONFIGS = Path(__file__).parents[2] / "configs"
GPU_CONFIGS = [path for path in sorted(CONFIGS.glob("*.yaml")) if load_config(path).device == "cuda"]


def qwen3(hidden, inner, layers, heads, tied):
    return Qwen3Config(
        vocab_size=151936,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=tied,
    )


MODELS = {
    "Qwen/Qwen3-0.6B": qwen3(1024, 3072, 28, 16, tied=True),
    "Qwen/Qwen3-8B": qwen3(4096, 12288, 36, 32, tied=False),
}


def plan(path, gigabytes, engine="vllm", overrides=()):
    config = load_config(path, overrides)
    card = Hardware(torch.device("cuda"), int(gigabytes * GIB), bf16=True)
    return plan_memory(
        config, ModelSize.of(MODELS[config.model]), config.data.max_prompt_tokens, engine, card
    )


def test_published_sizes():
    small, large = (ModelSize.of(config) for config in MODELS.values())
    assert (small.parameters, large.parameters) == (596_049_920, 8_190_735_360)
    assert large.kv_per_token == 36 * 2 * 8 * 128


@pytest.mark.parametrize("engine", ["vllm", "torch"])
@pytest.mark.parametrize("path", GPU_CONFIGS, ids=lambda path: path.stem)
def test_each_gpu_config_fits_the_card_that_it_names(path, engine):
    named = int(re.search(r"Hardware: one (\d+) GB GPU", path.read_text())[1])
    usable = 0.98 * named  # a card reports a little less than its name says
    found, config = plan(path, usable, engine), load_config(path)
    parameters = ModelSize.of(MODELS[config.model]).parameters
    # Master weights, gradients and two moments in fp32; policy and reference in bf16.
    assert 20 * parameters < found.peak_bytes < 0.9 * usable * GIB
    assert found.sequences >= (config.rollout.group_size if engine == "vllm" else 1)
    with pytest.raises(SetupError, match=r"needs about \d+ GB"):
        plan(path, named / 2, engine)


def test_vllms_cache_is_what_is_left_after_adam():
    found = plan(CONFIGS / "qwen3_0_6b.yaml", 24)
    # The trainer's 16 bytes a parameter without gradients, vLLM's 2, and its workspace.
    left = 0.9 * 24 * GIB - 18 * 596_049_920 - 2 * GIB
    per_sequence = (2560 + 128) * 28 * 2 * 8 * 128 * 2
    assert left - per_sequence < found.kv_cache_bytes <= left


def test_checkpointing_is_on_only_where_it_is_needed():
    path = CONFIGS / "qwen3_8b.yaml"
    assert [plan(path, gb).activation_checkpointing for gb in (200, 288)] == [True, False]
    assert plan(path, 288, overrides=["trainer.activation_checkpointing=true"]).activation_checkpointing


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_the_estimate_is_near_what_autograd_saves(kind, folder_of):
    def saved_bytes(**settings):
        _, trainer, _ = tiny.build(folder_of(kind), trainer=settings)
        weights, storages = {p.data_ptr() for p in trainer.policy.parameters()}, {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.policy(trainer.prepare(tiny.groups())[0].row)
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    size = ModelSize.of(load_model_config(folder_of(kind)))
    assert 0.5 < saved_bytes() / (128 * size.layers * size.saved_per_layer * 4) < 1.6
    assert saved_bytes(activation_checkpointing=True) < saved_bytes() / 4


def test_a_row_too_short_is_refused(folder_of):
    with pytest.raises(SetupError, match="Set it to 256 or auto"):
        tiny.build(folder_of(), longest_prompt=105)
