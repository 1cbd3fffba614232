"""Router replay from the sampler to the gradient, and the probe that decides on it."""

from dataclasses import replace
from types import MethodType

import pytest
import torch
from torch.overrides import TorchFunctionMode

from forge_rl.algorithms.datum import rollout_data
from forge_rl.errors import SetupError
from forge_rl.models.experts import routers_of
from forge_rl.models.routing import probe_routing
from forge_rl.rollout.sampler import Batch, Sampler
from forge_rl.workers.event_loop import EventLoopThread
from tests import families, tiny

_OTHERS = ["qwen3_5_moe", "glm4_5", "mixtral", "gemma4_moe", "granite4_h"]
FAMILIES = [
    "qwen3_moe",
    "gpt_oss",
    "deepseek_v3",
    *(pytest.param(n, marks=pytest.mark.slow) for n in _OTHERS),
]


class SecondChoice(TorchFunctionMode):
    """Takes the next best expert in place of the k-th, as rounding does where the two score alike."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[1:] == (4,):
            indices = args[0].argsort(descending=True)[:, [0, 2]]
            return args[0].gather(1, indices), indices
        return result


def perturb_routers(model):
    def forward(router, *args):
        with SecondChoice():
            return type(router).forward(router, *args)

    for router in routers_of(model):
        router.forward = MethodType(forward, router)


def source_of(name, folder):
    if name == "mixtral":
        return tiny.save(folder, name, num_local_experts=4)
    tiny.skip_unless_it_packs(name)
    return families.save(folder, name)


def sampled_groups(generator):
    batch = Batch("test", tiny.single_turn(), dict(enumerate(tiny.prompts())), 4, 1.0, records_routes=True)
    with EventLoopThread() as loop, Sampler(generator, generator._engine._sampling, 0, loop) as sampler:
        return [tiny.group(g.prompt, g.completions, [1, -1, 0.5, -0.5]) for g in sampler.sample(batch)]


def without_routes(groups):
    def bare(each):
        return replace(each, prompt_routes=b"", tokens=replace(each.tokens, routes=b""))

    return [replace(group, completions=tuple(map(bare, group.completions))) for group in groups]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_closes_the_gap_to_a_sampler_that_routes_otherwise(name, tmp_path):
    generator, trainer, _ = tiny.build(
        source_of(name, tmp_path), trainer={"lr": 0.0, "activation_checkpointing": True}
    )
    perturb_routers(generator._engine._model)
    perturb_routers(generator._engine._decoder)
    groups = sampled_groups(generator)
    replayed = tiny.step(trainer, groups)
    own = tiny.step(trainer, without_routes(groups))
    assert replayed["rollout/logprob_gap"] < 1e-5
    assert own["rollout/logprob_gap"] > 100 * replayed["rollout/logprob_gap"]
    assert (replayed["moe/rerouted"], "moe/rerouted" in own) == (1, False)
    gradients = tiny.gradients(trainer, groups)
    routers = {p for router in routers_of(trainer.policy.model) for p in router.parameters() if p.ndim == 2}
    assert all(gradients[key].any() for key, p in trainer.policy.model.named_parameters() if p in routers)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_models_own_routes_change_no_bit(name, tmp_path):
    source = source_of(name, tmp_path)
    generator, replaying, _ = tiny.build(source)
    _, plain, _ = tiny.build(source, rollout={"router_replay": False})
    groups = sampled_groups(generator)
    data = rollout_data(groups)
    assert (replaying.forward(data) == plain.forward(data)).all()
    torch.testing.assert_close(
        tiny.gradients(replaying, groups), tiny.gradients(plain, groups), rtol=0, atol=0
    )
    assert tiny.step(replaying, groups)["moe/rerouted"] == 0


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_the_reference_chooses_its_own_experts(lora, folder_of):
    folder = folder_of("qwen3_moe")
    generator, trainer, _ = tiny.build(folder, algorithm={"kl_coef": 0.1}, trainer={"lora": lora})
    perturb_routers(generator._engine._decoder)
    groups = sampled_groups(generator)
    unrouted = trainer.forward(rollout_data(without_routes(groups)))
    assert trainer.forward(rollout_data(groups), "reference") == pytest.approx(unrouted, abs=1e-5)
    assert trainer.forward(rollout_data(groups)) != pytest.approx(unrouted, abs=1e-4)


def test_a_compiled_backward_pass_never_chooses_experts_again(folder_of, aot_eager):
    """Under Inductor in bf16 its scores round otherwise, which gave one token in a hundred other experts."""
    sections = {"algorithm": {"name": "sft"}, "rollout": None, "rewards": None}
    settings = {"activation_checkpointing": True, "router_aux_loss_coef": 0.0}
    _, trainer, _ = tiny.build(folder_of("qwen3_moe"), True, trainer=settings, **sections)
    loss = trainer.policy(tiny.rows(trainer, tiny.groups(count=1))[0].row).logprobs.sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    operations = {event.name for event in profile.events()}
    assert "aten::_softmax" in operations  # so the block is recomputed
    assert "aten::topk" not in operations


def test_a_router_that_would_give_a_replayed_expert_no_weight_fails_the_probe():
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "kv_lora_rank": 16}
    sizes |= {"num_key_value_heads": 2, "n_group": 4, "topk_group": 1, "head_dim": 64}
    assert probe_routing(tiny.model("deepseek_v2", **sizes, topk_method="greedy")).can_replay
    routing = probe_routing(tiny.model("deepseek_v2", **sizes, topk_method="group_limited_greedy"))
    assert (routing.shows_logits, routing.can_replay) == (True, False)


def test_a_model_that_fails_the_probe_trains_without_replay_unless_that_is_demanded(folder_of):
    folder = folder_of("phimoe", num_local_experts=4)
    assert not tiny.build(folder)[1].replays_routes()
    with pytest.raises(SetupError, match="did not take given experts"):
        tiny.build(folder, rollout={"router_replay": True})
