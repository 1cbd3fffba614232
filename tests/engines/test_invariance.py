"""On a CPU, no bit of a sample depends on the requests beside it, also in a mixture of experts."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from forge_rl.compilation import Compiler
from forge_rl.engines import expert_tiles, invariance
from forge_rl.engines.build import embedded_engine
from forge_rl.engines.invariance import RoundingProbe, WholeVectors
from forge_rl.engines.transformers_engine import GenerateEngine
from tests import families, tiny
from tests.engines.test_torch_engine import uneven_requests

SLOW = pytest.mark.slow
BF16 = {"precision": "bf16"}
LORA = {"lora": {"rank": 3}}
NF4 = {"lora": {"rank": 4, "base": "nf4"}}


@pytest.fixture
def three_threads():
    """They share a tensor out in the middle of its rows."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def engine_of(tmp_path, monkeypatch):
    """Builds the engine of a run with episodes. Only it is compiled, and not the trainer."""

    def build(name, trainer, compile=False, slots=10, **changes):
        def invariant_engine(model, architecture, sampling, plan, _scope, *rest):
            sampling = replace(sampling, batch_invariant=True)
            scope = Compiler(compile).scope("generator")
            return embedded_engine(model, replace(architecture, **changes), sampling, plan, scope, *rest)

        monkeypatch.setattr("forge_rl.blueprint.embedded_engine", invariant_engine)
        rollout = {"prompts_per_step": 2, "group_size": slots // 2, "max_new_tokens": 8}
        source = families.save(tmp_path, name)
        generator, worker, _ = tiny.build(source, longest_prompt=70, rollout=rollout, trainer=trainer)
        if "lora" in trainer:  # adapters begin at zero
            tiny.perturb(worker)
            worker.restore(worker.optimizer.master.items())
        return generator._engine

    return build


def assert_same_in_any_company(engine):
    """Compare tokens, log-probs and routes. The requests fill every slot, and then other ones."""
    requests = uneven_requests()
    requests += [each._replace(seed=99) for each in requests[: engine._batch_size - 10]]
    requests = [each._replace(limit=min(each.limit, 8), routes_from=1) for each in requests]
    together = tiny.generate(engine, requests)
    assert all(output.routes for output in together)
    assert tiny.generate(engine, requests[::-2]) == together[::-2]
    assert tiny.generate(engine, requests[9:10]) == together[9:10]


@pytest.mark.parametrize(
    ("name", "trainer"),
    [
        ("qwen3_5_moe", LORA),  # its shared expert has a gate of one number
        ("gpt_oss", LORA),  # transposed experts, with biases
        ("glm4_5", NF4),  # a router that takes a sigmoid
        *(
            pytest.param(name, trainer, marks=SLOW)
            for name in ("qwen3_moe", "qwen3_5_moe", "gemma4_moe", "gpt_oss", "granite4_h", "deepseek_v3")
            for trainer in ({}, BF16, BF16 | NF4)
        ),
    ],
    ids=str,
)
def test_a_mixture_gives_a_request_the_same_bits_in_any_company(name, trainer, engine_of):
    assert_same_in_any_company(engine_of(name, trainer))


@SLOW
@pytest.mark.parametrize(
    ("name", "trainer"), [("qwen3_5_moe", {}), ("gpt_oss", {}), ("glm4_5", BF16 | NF4)], ids=str
)
def test_so_it_does_through_inductor(name, trainer, engine_of):
    assert_same_in_any_company(engine_of(name, trainer, compile=True, slots=20))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=SLOW)])
def test_so_it_does_through_generate(compile, engine_of, aot_eager):
    engine = engine_of("glm4_5", {}, compile, attention="sdpa")
    assert isinstance(engine, GenerateEngine)
    assert_same_in_any_company(engine)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_experts_row_is_the_same_among_any_number(dtype, is_transposed):
    torch.manual_seed(0)
    stack = torch.randn(3, 520, 96).to(dtype) if is_transposed else torch.randn(3, 96, 520).to(dtype).mT
    rows = torch.randn(150, 520).to(dtype)

    def product(rows, counts):
        ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32)
        return expert_tiles.tiled_product(rows, stack, ends)

    whole = product(rows, [0, 150, 0])
    torch.testing.assert_close(whole, (rows.float() @ stack[1].float()).to(dtype), atol=1e-3, rtol=1e-2)
    for count in (1, 2, 3, 7, 17, 65):
        assert torch.equal(product(rows[9:], [5, count, 136 - count])[5 : 5 + count], whole[14 : 14 + count])


def in_halves(rows, weight):
    halves = zip(rows.float().chunk(2, 1), weight.float().chunk(2, 1), strict=True)
    return sum((each[:, None] * own).sum(2) for each, own in halves).to(rows.dtype)


def at_once(rows, weight):
    return (rows.float()[:, None] * weight.float()).sum(2).to(rows.dtype)


def in_fours(rows, weight):
    """A kernel that sums its leftover rows in another order."""
    whole = len(rows) - len(rows) % 4
    return torch.cat([at_once(rows[:whole], weight), in_halves(rows[whole:], weight)])


def test_the_probe_sees_the_order_of_a_sum_through_bf16():
    probe = RoundingProbe(in_fours, torch.empty(1, 256, dtype=torch.bfloat16))
    assert probe.errors(4) == probe.errors(8) != probe.errors(3) == probe.errors(1)
    assert probe.errors(6) is None


def test_slots_and_tiles_avoid_the_sizes_that_round_otherwise(monkeypatch):
    monkeypatch.setattr(invariance, "linear", in_fours)
    assert [invariance.slots_that_round_alike(tiny.model(), slots) for slots in (3, 8, 9)] == [3, 8, 12]
    monkeypatch.setattr(expert_tiles, "_kernel", lambda _: in_fours)
    sizes = expert_tiles._sizes_that_round_alike.__wrapped__((8, 64), (64, 1), torch.float32, 1)
    assert sizes == (4, 8, 12, 16, 24, 32, 48, 64)


@pytest.mark.parametrize("function", [torch.sigmoid, functional.silu, functional.softplus])
@pytest.mark.parametrize("shape", [(50, 1), (64, 1100)])
def test_an_activation_leaves_no_number_over(function, shape, three_threads):
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with WholeVectors():
        outputs = function(inputs)
        assert torch.equal(function(inputs.flip(0)), outputs.flip(0))
    torch.testing.assert_close(outputs, function(inputs))


@pytest.mark.parametrize("name", ["gemma4_moe", pytest.param("gpt_oss", marks=SLOW)])
def test_the_trainers_gradient_adds_nothing_at_a_repeated_index(name, tmp_path):
    """In a long row, threads would add those terms in an order that varies."""
    _, trainer, _ = tiny.build(families.save(tmp_path, name))
    repeats = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "index_put" in operator.__name__ and args[3:4] == (True,):
                indices = torch.stack(torch.broadcast_tensors(*args[1])).flatten(1)
                repeats.append(indices.shape[1] - indices.unique(dim=1).shape[1])
            return operator(*args, **(kwargs or {}))

    with Watch():
        tiny.gradients(trainer, tiny.groups())
    assert set(repeats) == {0}
