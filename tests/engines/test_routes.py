"""Each engine tells the experts that plain transformers chooses, at the positions that chose them."""

import subprocess
import sys
from array import array
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from forge_rl.compilation import Compiler
from forge_rl.engines.build import embedded_engine
from forge_rl.engines.transformers_engine import GenerateEngine
from forge_rl.errors import SetupError
from forge_rl.models.experts import expert_count, expert_layers
from forge_rl.records import SampleRequest, route_type
from forge_rl.weights.loading import probe
from tests import families, tiny
from tests.engines.compiling import only_the_generator


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """Its first block is dense, and two more have experts."""
    folder = tmp_path_factory.mktemp("glm")
    return families.save(folder, "glm4_5", wide=True, num_hidden_layers=3, n_routed_experts=8)


def plain_routes(model, ids):
    """The experts [tokens, layers, k] of one sequence, in ascending order."""
    found = []
    with ExitStack() as hooks, torch.no_grad():
        for experts in expert_layers(model):
            hooks.enter_context(experts.register_forward_pre_hook(lambda _, args: found.append(args[1])))
        model(input_ids=torch.tensor([ids]), use_cache=False)
    return torch.stack(found, 1).sort().values.numpy()


def mixed_requests(start=20, limit=9):
    """Prompts that repeat, share a start, or have one token, and that ask for all routes, some or none."""
    common = [7 * n % 90 for n in range(start)]
    prompts = [[*common, 1, 2, 3], [*common, 4, 5], [*common, 1, 2, 3], [9], [3, 1, 4, 1, 5]] * 3
    return [
        SampleRequest(
            array("i", prompt),
            seed,
            limit=1 + 5 * seed % limit,
            routes_from=[1, len(prompt), 1, None, max(1, len(prompt) - 2), 1][seed % 6],
        )
        for seed, prompt in enumerate(prompts)
    ]


def check(engine, model, requests):
    dtype = route_type(expert_count(expert_layers(model)[0]))
    for request, output in zip(requests, tiny.generate(engine, requests), strict=True):
        if request.routes_from is None:
            assert output.routes == output.prompt_routes == b""
            continue
        expected = plain_routes(model, [*request.prompt, *output.token_ids[:-1]])[request.routes_from - 1 :]
        found = np.frombuffer(output.prompt_routes + output.routes, dtype).reshape(-1, *expected.shape[1:])
        np.testing.assert_array_equal(np.sort(found), expected)
        assert len(output.routes) == len(output.token_ids) * found[0].nbytes


def test_the_compiled_torch_engine_records_with_one_graph_for_all_expert_layers(glm, aot_eager, monkeypatch):
    only_the_generator(monkeypatch)
    generator, _, compiler = tiny.build(glm, compile=True)
    check(generator._engine, families.plain("glm4_5", glm), mixed_requests())
    assert compiler.report()["generator"]["graphs"] == 3  # a dense block, one with experts, and the sampler
    assert compiler.new_graphs() == 0


def test_a_hybrid_is_recorded_in_prompts_that_take_several_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("forge_rl.sizing.memory.prefill_tokens", lambda _: 16)
    folder = families.save(tmp_path, "qwen3_5_moe")
    generator, _, _ = tiny.build(folder)
    check(generator._engine, families.plain("qwen3_5_moe", folder), mixed_requests(limit=4))


def test_more_than_256_experts_take_16_bits_and_routes_follow_new_weights(folder_of):
    folder = folder_of("qwen3_moe", num_experts=300, moe_intermediate_size=4, num_hidden_layers=1)
    generator, trainer, _ = tiny.build(folder)
    requests = mixed_requests(limit=3)[:3]
    check(generator._engine, tiny.plain(folder), requests)
    tiny.perturb(trainer)
    generator.sleep()
    generator.load_weights(trainer.weights(), version=1)
    check(generator._engine, tiny.plain_with_weights(folder, trainer), requests)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_engine_on_generate_records_too(compile, glm, aot_eager):
    own = tiny.build(glm)[0]._engine
    model = families.plain("glm4_5", glm)
    architecture = replace(probe(model, None), attention="eager")
    model.set_experts_implementation("grouped_mm")
    compiler = Compiler(compile)
    scope = compiler.scope("generator")
    engine = embedded_engine(model, architecture, own._sampling, own._plan, scope, architecture.routing)
    assert isinstance(engine, GenerateEngine)
    check(engine, families.plain("glm4_5", glm), mixed_requests())
    assert compiler.new_graphs() == 0


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("compile", "arguments"),
    [
        (False, {"num_gpu_blocks_override": 8, "block_size": 32, "max_num_batched_tokens": 48}),
        pytest.param(True, {}, marks=pytest.mark.slow),
        pytest.param(
            False,
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["preempted", "compiled", "drafted"],
)
def test_vllm_records_through_its_prefix_cache_and_new_weights(compile, arguments, glm, monkeypatch):
    from vllm.v1.core.sched.scheduler import Scheduler

    only_the_generator(monkeypatch)
    preempted = []
    preempt = Scheduler._preempt_request
    monkeypatch.setattr(Scheduler, "_preempt_request", lambda *a, **k: preempted.append(preempt(*a, **k)))
    rollout = {"engine": "vllm", "max_new_tokens": 40, "stop": ["q"], "vllm": {"max_num_seqs": 8} | arguments}
    with ExitStack() as cleanup:
        sections = {"rollout": rollout, "trainer": {"row_tokens": 256}}
        generator, trainer, _ = tiny.build(glm, compile, longest_prompt=160, cleanup=cleanup, **sections)
        requests = mixed_requests(start=150, limit=39)
        check(generator._engine, families.plain("glm4_5", glm), requests)
        tiny.perturb(trainer)
        generator.load_weights(trainer.weights(), version=1)
        check(generator._engine, tiny.plain_with_weights(glm, trainer), requests[:3])
    assert bool(preempted) == ("block_size" in arguments)


@pytest.mark.vllm
def test_a_setting_with_which_vllm_cannot_record_is_named(glm):
    rollout = {"engine": "vllm", "router_replay": True, "vllm": {"enable_prefix_caching": False}}
    with pytest.raises(SetupError, match=r"no routes with this rollout\.vllm\.enable_prefix_caching"):
        tiny.build(glm, rollout=rollout)


@pytest.mark.slow
def test_routes_come_out_of_inductors_kernels(glm, monkeypatch):
    only_the_generator(monkeypatch)
    generator, _, compiler = tiny.build(glm, compile=True)
    check(generator._engine, families.plain("glm4_5", glm), mixed_requests())
    assert compiler.new_graphs() == 0


@pytest.mark.vllm
@pytest.mark.slow
def test_vllms_runner_for_gpus_records_them(glm):
    command = [sys.executable, "-m", "tests.engines.interpreted_vllm", glm]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, "torch") for name in ("gpt_oss", "gemma4_moe", "qwen3_vl_moe", "granite4_h")),
        *(pytest.param(name, "vllm", marks=pytest.mark.vllm) for name in ("gemma4_moe", "qwen3_vl_moe")),
    ],
)
def test_other_families_are_recorded(name, engine, tmp_path):
    folder = families.save(tmp_path, name, wide=True)
    with ExitStack() as cleanup:
        sections = {"rollout": {"engine": engine, "router_replay": True}, "trainer": {"row_tokens": 256}}
        generator, _, _ = tiny.build(folder, longest_prompt=160, cleanup=cleanup, **sections)
        check(generator._engine, families.plain(name, folder), mixed_requests(start=150))
