"""What only a GPU can show. Each check also runs on the CPU, as far as it goes, so that it cannot rot."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from forge_rl.rollout import torch_engine
from tests import tiny

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")]
KL = {"kl_coef": 0.1}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("aot_eager")
    return request.param


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_gradients_equal_those_of_an_eager_cpu(kind, compile, device, folder_of):
    """On a GPU, these come from FlexAttention's kernels."""
    _, expected, _ = tiny.build(folder_of(kind), algorithm=KL)
    _, trainer, compiler = tiny.build(folder_of(kind), compile, device=device, algorithm=KL)
    groups = tiny.groups(count=5)
    assert tiny.worst_relative_error(tiny.gradients(trainer, groups), tiny.gradients(expected, groups)) < 1e-3
    assert compiler.new_graphs() == 0


def assert_follows_updates(folder, generator, trainer):
    for version in (1, 2):
        before = tiny.sample(generator, tiny.prompts())
        generator.sleep()
        tiny.perturb(trainer)
        generator.load_weights(trainer.weights(), version)
        model = tiny.plain_with_weights(folder, trainer)
        after = tiny.sample(generator, tiny.prompts())
        assert tiny.sampler_gap(model, after) < 0.1 < 0.3 < tiny.sampler_gap(model, before)


def test_the_decode_graph_is_captured_and_valid_after_an_update(device, folder_of):
    generator, trainer, compiler = tiny.build(folder_of(), True, device=device)
    assert compiler.report()["generator"]["cuda_graphs"] == (device == "cuda")
    assert_follows_updates(folder_of(), generator, trainer)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.vllm), pytest.param("cuda", marks=NEEDS_GPU)]
)
def test_vllm_sleeps_and_wakes_with_its_graphs_valid(device, folder_of):
    pytest.importorskip("vllm")
    gpu, sections = device == "cuda", {"rollout": {"engine": "vllm"}, "trainer": {"precision": "bf16"}}
    with ExitStack() as cleanup:
        generator, trainer, compiler = tiny.build(
            folder_of(), gpu, cleanup=cleanup, device=device, **sections
        )
        assert (compiler.report()["generator"]["cuda_graphs"] > 0) == gpu
        assert_follows_updates(folder_of(), generator, trainer)
        if gpu:
            free = torch.cuda.mem_get_info()[0]
            generator.sleep()
            assert torch.cuda.mem_get_info()[0] > free


class NoValuesRead(TorchDispatchMode):
    """The operations for which a GPU's host would have to wait."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        by_mask = name.startswith("index") and any(
            getattr(index, "dtype", None) == torch.bool for index in torch.utils._pytree.tree_leaves(args[1])
        )
        assert not by_mask and name not in ("_local_scalar_dense", "nonzero", "masked_select", "equal"), func
        return func(*args, **kwargs or {})


@contextmanager
def never_waiting(device):
    with ExitStack() as cleanup:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            cleanup.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            cleanup.enter_context(NoValuesRead())
        yield


def test_the_row_and_decode_loops_never_wait_for_the_device(device, folder_of, monkeypatch):
    sections = {"algorithm": KL, "trainer": {"precision": "bf16"}}
    generator, trainer, _ = tiny.build(folder_of(), device == "cuda", device=device, **sections)
    with never_waiting(device):
        trainer.backward(rows := trainer.prepare(tiny.groups(count=6)))
    assert len(rows) > 2
    looks, burst = [], generator._engine._burst

    def watched(running, held):
        looks.append(len(running))
        with never_waiting(device):
            return burst(running, held)

    monkeypatch.setitem(torch_engine.BURST, device, torch_engine.BURST["cuda"])
    monkeypatch.setattr(generator._engine, "_burst", watched)
    tiny.sample(generator, tiny.prompts(2))
    assert len(looks) == 2  # for 24 tokens
