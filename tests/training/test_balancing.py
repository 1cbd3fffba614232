"""The routers' balancing loss and the metrics of their load, against plain transformers."""

import logging

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import forge_rl
from forge_rl.errors import SetupError
from forge_rl.models.experts import routers_of
from forge_rl.runs.findings import read_findings
from forge_rl.runs.symptoms import History, router_collapse
from tests import families, tiny

SFT = {"algorithm": {"name": "sft"}, "rollout": None, "rewards": None}
SETTINGS = {
    "qwen3_moe": {"num_experts": 8},
    "gpt_oss": {"num_local_experts": 8},
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "phimoe": {"num_local_experts": 8},  # its router has no `topk`
}


def mixture(folder_of, kind="qwen3_moe", coefficient=0.5):
    return folder_of(kind, router_aux_loss_coef=coefficient, output_router_logits=True, **SETTINGS[kind])


def plain_update(folder, groups):
    """Return transformers' result for all the sequences as one padded batch, and its gradients."""
    pairs = [(list(g.prompt.token_ids), list(c.tokens.ids)) for g in groups for c in g.completions]

    def padded(sequences, value):
        return pad_sequence([torch.tensor(each) for each in sequences], True, value)

    model = tiny.plain(folder)
    mask = padded([[1] * len(prompt + reply) for prompt, reply in pairs], 0)
    result = model(
        padded([prompt + reply for prompt, reply in pairs], 0),
        attention_mask=mask,
        labels=padded([[-100] * len(prompt) + reply for prompt, reply in pairs], -100),
        output_router_logits=True,
    )
    result.loss.backward()
    logits = torch.stack(result.router_logits)[:, mask.flatten().bool()]
    return result, logits, {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "compile", "trainer"),
    [
        ("qwen3_moe", False, {"row_tokens": 128}),
        ("qwen3_moe", False, {"row_tokens": 1024, "activation_checkpointing": True}),
        ("gpt_oss", False, {}),
        ("mixtral", False, {}),
        ("granitemoe", False, {}),
        ("qwen3_moe", "aot_eager", {"row_tokens": 128, "activation_checkpointing": True}),
        pytest.param("phimoe", False, {}, marks=pytest.mark.slow),
        pytest.param(
            "gpt_oss",
            "inductor",
            {"row_tokens": 128, "activation_checkpointing": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_loss_and_gradient_equal_transformers(kind, compile, trainer, folder_of, monkeypatch):
    monkeypatch.setattr("forge_rl.compilation.BACKEND", compile or "inductor")
    folder = mixture(folder_of, kind)
    groups = tiny.groups(count=4)
    expected, logits, gradients = plain_update(folder, groups)
    _, worker, compiler = tiny.build(folder, bool(compile), longest_prompt=64, trainer=trainer, **SFT)
    assert tiny.worst_relative_error(tiny.gradients(worker, groups), gradients) < 1e-4
    metrics = tiny.step(worker, groups)
    assert metrics["moe/balancing_loss"] == pytest.approx(expected.aux_loss.item(), abs=1e-5)
    assert metrics["loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
    loads = torch.stack([each.flatten().bincount(minlength=8) for each in logits.topk(2).indices]).float()
    assert metrics["moe/imbalance"] == pytest.approx(loads.max() / loads.mean())
    assert metrics["moe/top_share"] == pytest.approx(loads.topk(2).values.sum(1).max() / loads[0].sum())
    assert compiler.new_graphs() == 0


@pytest.mark.parametrize(
    ("lora", "compile"),
    [
        ({"experts": False}, False),
        ({"base": "nf4"}, False),
        pytest.param({"experts": False}, True, marks=pytest.mark.slow),
        pytest.param({"experts": False, "base": "nf4"}, True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_router_with_an_adapter_or_in_nf4_is_balanced_by_its_whole_logits(
    lora, compile, tmp_path, aot_eager
):
    """Gemma 4's router has a linear layer. The rank is the number of experts, so A's result looks alike."""
    source = families.save(tmp_path, "gemma4_moe")
    settings = {"lora": {"rank": 4} | lora, "router_aux_loss_coef": 1.0, "activation_checkpointing": True}
    _, worker, compiler = tiny.build(source, compile, trainer=settings, **SFT)
    tiny.perturb(worker)
    model = families.plain("gemma4_moe", source)
    model.load_state_dict(dict(worker.weights().items()), strict=False)
    logits = []
    for router in routers_of(model):
        router.proj.register_forward_hook(lambda _module, _inputs, output: logits.append(output))
    gradients = []  # of the embedded tokens

    def note_gradient(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(gradients.append)

    for each in model, worker.policy.model:
        each.get_input_embeddings().register_forward_hook(note_gradient)
    (group,) = tiny.groups(count=1, size=1)
    loss = -tiny.solo_logprobs(model, group.prompt, group.completions[0]).mean()
    balancing = load_balancing_loss_func(tuple(logits), 4, 2)
    (loss + balancing).backward()
    assert tiny.step(worker, [group])["moe/balancing_loss"] == pytest.approx(balancing.item(), abs=1e-5)
    expected, found = gradients
    torch.testing.assert_close(found[:, : expected.shape[1]], expected, atol=1e-5, rtol=1e-3)
    assert compiler.new_graphs() == 0


def test_a_config_that_asks_for_router_logits_gets_no_hooks_and_is_saved_so(folder_of, tmp_path):
    folder = folder_of("qwen3_moe", output_router_logits=True, num_hidden_layers=1)
    _, worker, _ = tiny.build(folder, trainer={"router_aux_loss_coef": 0.0}, **SFT)
    assert not any(
        module._forward_hooks for module in routers_of(worker.policy.model)
    )  # which cannot compile
    worker.save_model(tmp_path)
    assert tiny.plain(tmp_path).config.output_router_logits


def test_fp16_scales_its_gradient_with_the_rest(folder_of):
    folder = mixture(folder_of, coefficient=50.0)
    groups = tiny.groups(count=2)
    gradients = plain_update(folder, groups)[2]
    _, worker, _ = tiny.build(folder, longest_prompt=64, trainer={"precision": "fp16"}, **SFT)
    expected = torch.stack([each.norm() for each in gradients.values()]).norm().item()
    assert tiny.step(worker, groups)["grad_norm"] == pytest.approx(expected, rel=0.05)


def test_rl_balances_only_when_asked_and_then_on_groups_without_an_advantage_too(folder_of):
    folder = mixture(folder_of, coefficient=0.5)
    groups = [tiny.group(g.prompt, g.completions, [0.0] * 4) for g in tiny.groups()]
    metrics = tiny.step(tiny.build(folder)[1], groups)
    assert (metrics["grad_norm"], "moe/balancing_loss" in metrics, metrics["moe/imbalance"] > 1) == (
        0,
        False,
        True,
    )
    metrics = tiny.step(tiny.build(folder, trainer={"router_aux_loss_coef": 0.1})[1], groups)
    assert metrics["loss"] == pytest.approx(0.1 * plain_update(folder, groups)[0].aux_loss.item(), abs=1e-5)
    assert metrics["grad_norm"] > 0


def test_a_heavy_weight_that_the_config_leaves_turned_off_is_not_taken(folder_of, caplog):
    folder = folder_of("gpt_oss", router_aux_loss_coef=0.9)
    groups = tiny.groups()
    with caplog.at_level(logging.INFO, "forge_rl"):
        _, default, _ = tiny.build(folder, longest_prompt=64, **SFT)
    _, without, _ = tiny.build(folder, longest_prompt=64, trainer={"router_aux_loss_coef": 0}, **SFT)
    torch.testing.assert_close(
        tiny.gradients(default, groups), tiny.gradients(without, groups), rtol=0, atol=0
    )
    assert "balancing loss is left out" in caplog.text


def test_a_dense_model_is_refused_a_balancing_loss(folder_of):
    with pytest.raises(SetupError, match="has no experts") as caught:
        tiny.build(folder_of(), trainer={"router_aux_loss_coef": 0.1})
    assert caught.value.key == "trainer.router_aux_loss_coef"


def test_a_run_says_that_it_balances_and_finds_a_collapsed_router(tmp_path, capsys):
    model = tiny.model("gpt_oss", num_local_experts=8)
    model.model.layers[1].mlp.router.bias.data[:2] = 100
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    sections = SFT | {"data": {"completion_field": "answer"}, "steps": 1}
    config = tiny.config(str(tmp_path / "model"), output_dir=str(tmp_path / "run"), **sections)
    run, last = forge_rl.train(config)
    assert "balancing loss is added with the model's own weight, 0.001" in " ".join(
        "".join(capsys.readouterr()).split()
    )
    assert (last["moe/imbalance"], last["moe/top_share"]) == (4, 1)
    assert [each.id for each in read_findings(run)] == ["router_collapse"]


@pytest.mark.parametrize(
    ("first", "now", "is_noticed"), [(0.3, 0.8, True), (0.3, 0.7, False), (0.7, 0.8, False)]
)
def test_a_steep_rise_is_a_collapse_too(first, now, is_noticed, recipe):
    history = History(recipe(), 1, 10)
    for step, share in enumerate([first, now, now, now], 1):
        history.add({"step": step, "moe/top_share": share, "moe/imbalance": 5})
    assert any(router_collapse(history)) == is_noticed
