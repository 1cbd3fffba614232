import re
from copy import copy
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from forge_rl import load_config
from forge_rl.cluster.reservation import bundle_sizes
from forge_rl.config import ClusterConfig
from forge_rl.config.composing import bundled_recipes
from forge_rl.errors import SetupError
from forge_rl.models.loading import Pretrained
from forge_rl.sizing.memory import plan_memory
from forge_rl.sizing.row_length import prompt_limit
from forge_rl.sizing.size import ModelSize
from forge_rl.sizing.workload import Workload
from forge_rl.system.hardware import Hardware
from forge_rl.system.memory import GIB
from forge_rl.training.mesh import tensor_parallel_plan
from tests import tiny
from tests.published import MODELS

CONFIGS = Path(__file__).parents[2] / "configs"
GPU_CONFIGS = [path for path in bundled_recipes().values() if load_config(path).device == "cuda"]


@cache
def size_of(name):
    return ModelSize(MODELS[name])


def plan(path, gigabytes, engine="vllm", overrides=(), main_gigabytes=2048):
    config = load_config(path, overrides)
    card = Hardware(torch.device("cuda"), int(gigabytes * GIB), True, main_gigabytes * GIB)
    size = copy(size_of(config.model))
    size.teachers = [size_of(name) for name in config.teachers()]
    return plan_memory(Workload(config, size, prompt_limit(config, unset=1024), engine, card))


def test_published_sizes():
    sizes = [size_of(name) for name in MODELS]
    assert [size.parameters for size in sizes[:4]] == [
        596_049_920,
        8_190_735_360,
        32_762_123_264,
        8_030_261_248,
    ]
    assert sizes[1].kv_per_token == 36 * 2 * 8 * 128
    qwen, _, gemma, gpt_oss = sizes[4:8]
    # Six blocks attend. Each of the other 18 has a convolution, and a matrix of state for each of 16 heads.
    assert (qwen.kv_per_token, qwen.state_per_sequence) == (6 * 2 * 2 * 256, 18 * (4 * 6144 + 16 * 128**2))
    assert gemma.kv_per_token == 2 * (12 * 256 + 3 * 512)  # the other 20 blocks take theirs from these
    assert (round(gpt_oss.parameters / 1e9, 1), gpt_oss.tower_parameters) == (20.9, 0)


@pytest.mark.parametrize("path", GPU_CONFIGS, ids=lambda path: path.stem)
def test_each_gpu_recipe_fits_the_cards_that_it_names(path):
    cards, named = map(int, re.search(r"Hardware: (\d+) GPUs? of (\d+) GB", path.read_text()).groups())
    config = load_config(path)
    model, cluster = MODELS[config.model], config.cluster or ClusterConfig()
    assert cards == (sum(bundle_sizes(config)) if config.cluster else 1)
    assert bool(tensor_parallel_plan(model, cluster.trainer.tensor_parallel)) == (path.stem == "qwen3_32b")
    engines = ["vllm", "torch"] if config.rollout.engine == "auto" else [config.rollout.engine]
    for engine in engines if config.generates else ["none"]:
        found = plan(path, 0.93 * named, engine)  # a card reports less than its name says: an L4, 22.5 of 24
        # The frozen weights alone, or master weights, gradients and two moments in fp32.
        per_parameter = 0.5 if config.trainer.has_nf4_base else 2 if config.trainer.lora else 16
        least = per_parameter * size_of(config.model).parameters / cluster.trainer.workers
        assert found.fits
        assert least < found.peak_bytes
        holds_a_group = found.sequences * cluster.generator.replicas >= config.rollout.group_size
        assert holds_a_group or "32k" in path.stem or (engine, config.rollout.engine) == ("torch", "auto")
        assert not plan(path, named / 2.5, engine).fits


def test_vllms_cache_is_what_is_left_after_adam():
    found = plan(CONFIGS / "qwen3_0_6b.yaml", 24)
    # The trainer's 16 bytes a parameter without gradients, vLLM's 2, and its workspace.
    left = 0.9 * 24 * GIB - 18 * 596_049_920 - 2 * GIB
    per_sequence = (2560 + 128) * 28 * 2 * 8 * 128 * 2
    assert left - per_sequence < found.kv_cache_bytes <= left


def test_vllm_fills_a_gpu_of_its_own_beside_fp8_weights_or_a_drafter():
    def generator(*overrides):
        found = plan(CONFIGS / "qwen3_8b.yaml", 80, overrides=overrides)
        assert found.fits
        assert found.sequences > found.sequences_wanted
        parts = found.footprints["generator"]
        assert 0 <= 0.9 * 80 * GIB - parts.total() < found.kv_cache_bytes / found.sequences
        return parts["generator's weights"]

    size = size_of("Qwen/Qwen3-8B")
    assert generator() - generator("rollout.precision=fp8") == size.block_parameters
    drafting = generator("rollout.vllm.speculative_config={method: mtp, num_speculative_tokens: 2}")
    assert drafting - generator() == 2 * size.block_parameters // size.layers
    shared = plan(CONFIGS / "qwen3_0_6b.yaml", 800)
    assert shared.sequences == shared.sequences_wanted


def test_checkpointing_is_on_only_where_it_is_needed():
    path = CONFIGS / "qwen3_8b.yaml"
    assert [plan(path, gb).activation_checkpointing for gb in (50, 72)] == [True, False]
    assert plan(path, 141, overrides=["trainer.activation_checkpointing=true"]).activation_checkpointing


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_the_estimate_is_near_what_autograd_saves(kind, folder_of):
    def saved_bytes(**settings):
        _, trainer, _ = tiny.build(folder_of(kind), trainer=settings)
        weights, storages = {p.data_ptr() for p in trainer.policy.parameters()}, {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.policy(tiny.rows(trainer, tiny.groups())[0].row)
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    size = ModelSize(Pretrained(folder_of(kind)).config)
    assert 0.5 < saved_bytes() / (128 * size.layers * size.saved_per_layer * 4) < 1.6
    assert saved_bytes(activation_checkpointing=True) < saved_bytes() / 4


def test_a_row_too_short_is_refused(folder_of):
    with pytest.raises(SetupError, match="Set it to 256 or auto"):
        tiny.build(folder_of(), longest_prompt=105)


@pytest.mark.parametrize(("more", "measured"), [([], 2.91), (["trainer.lora.rank=16"], 1.92)])
def test_a_sharded_cpu_trainer_is_near_its_recorded_peak(more, measured):
    """SmolLM2-135M, by `benchmarks.plan_accuracy`. With LoRA, the peak comes as the model is saved."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes, **heads)
    overrides = ["cluster.trainer.shards=2", "compile=false", "rollout.prompts_per_step=2", *more]
    config, cpu = load_config("smollm2_135m", overrides), Hardware(torch.device("cpu"), 64 * GIB, bf16=False)
    found = plan_memory(Workload(config, ModelSize(model), 40, "torch", cpu))
    assert found.peak_bytes / GIB == pytest.approx(measured, rel=0.15)


def test_auto_offloads_only_what_the_card_lacks_and_main_memory_can_take():
    def long_rows(gigabytes, *more, **machine):
        overrides = ["rollout.max_new_tokens=16000", "trainer.row_tokens=auto", *more]
        return plan("qwen3_8b_lora", gigabytes, "torch", overrides, **machine)

    roomy, tight, tighter = map(long_rows, (32, 25.5, 24))
    assert all(each.fits for each in (roomy, tight, tighter))
    assert 0 == roomy.offloaded_blocks < tight.offloaded_blocks < tighter.offloaded_blocks < 36
    assert tight.main_memory["offloaded activations"] == tight.offloaded_blocks * 2**27
    short = long_rows(24, main_gigabytes=9)
    assert (short.fits, short.fits_main_memory) == (False, True)
    assert not long_rows(25.5, "trainer.activation_offload=false").fits
    assert long_rows(80, "trainer.activation_offload=true").offloaded_blocks == 36
    assert not long_rows(80, "trainer.activation_offload=true", main_gigabytes=9).fits


def test_a_resumed_run_keeps_its_rows_and_slots_while_they_can_be_made_to_fit():
    config = load_config("smollm2_135m", ["rollout.max_new_tokens=256", "rollout.prompts_per_step=1"])

    def on_cpu(gigabytes, earlier=None):
        cpu = Hardware(torch.device("cpu"), int(gigabytes * GIB), bf16=False)
        choices = earlier.choices if earlier else {}
        return plan_memory(Workload(config, size_of("Qwen/Qwen3-0.6B"), 64, "torch", cpu, earlier=choices))

    roomy, tight = on_cpu(64), on_cpu(17)
    assert tight.row_tokens < roomy.row_tokens
    assert on_cpu(64, tight).choices == tight.choices
    assert not on_cpu(64, tight).departs
    squeezed = on_cpu(17, roomy)
    assert (squeezed.row_tokens, squeezed.sequences) == (roomy.row_tokens, roomy.sequences)
    assert (squeezed.activation_checkpointing, squeezed.fits) == (True, True)
    assert on_cpu(12, roomy).departs


def test_a_long_row_is_tiled_before_main_memory_is_spent():
    plans = [plan("qwen3_8b_32k", gigabytes, "torch") for gigabytes in (36, 26, 20)]
    assert [(each.tiled, each.offloaded_blocks > 0, each.fits) for each in plans] == [
        (False, False, True),
        (True, False, True),
        (True, True, True),
    ]
