import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forge_rl.errors import SetupError
from forge_rl.models.architecture import choose_attention
from forge_rl.models.loading import Pretrained, end_token_ids, load_classifier, load_tokenizer
from forge_rl.weights.loading import WeightFiles, load_policy, probe, probe_first_blocks
from forge_rl.weights.tensor_files import TensorFiles
from tests import families, tiny


@pytest.fixture
def folder(folder_of, tmp_path):
    return Path(shutil.copytree(folder_of(), tmp_path / "model"))


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("old", ["", "layers.1."], ids=["whole model", "one block"])
def test_keys_left_by_torch_compile_load_and_are_not_saved_again(old, folder, tmp_path):
    expected = load_file(folder / "model.safetensors")
    rewrite_weights(folder, lambda w: {k.replace(old, f"{old}_orig_mod.", 1): v for k, v in w.items()})
    tiny.save_trained(tiny.build(folder)[1], folder, tmp_path / "saved")
    torch.testing.assert_close(load_file(tmp_path / "saved" / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "compile", "checkpointing"),
    [
        *((kind, False, True) for kind in ("qwen3", "gpt2", "qwen3_moe")),
        *(
            pytest.param(kind, False, False, marks=pytest.mark.slow)
            for kind in ("qwen3", "gpt2", "qwen3_moe")
        ),
        ("gpt2", True, True),
        *(pytest.param(kind, True, True, marks=pytest.mark.slow) for kind in ("qwen3", "qwen3_moe")),
    ],
)
def test_wrapping_renames_nothing(kind, compile, checkpointing, folder_of, tmp_path, aot_eager):
    settings = {"activation_checkpointing": checkpointing, "precision": "bf16"}
    _, trainer, _ = tiny.build(folder_of(kind), compile, trainer=settings)
    assert trainer.weights().keys() == dict(tiny.plain(folder_of(kind)).named_parameters()).keys()
    tiny.save_trained(trainer, folder_of(kind), tmp_path)
    saved, original = (load_file(Path(f, "model.safetensors")) for f in (tmp_path, folder_of(kind)))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


def test_a_missing_weight_is_refused(folder):
    rewrite_weights(folder, lambda w: {k: v for k, v in w.items() if k != "model.norm.weight"})
    with pytest.raises(SetupError, match=r"model\.norm\.weight"):
        load_policy(Pretrained(str(folder)), tiny.CPU)


def test_a_reward_model_without_its_head_is_refused(folder):
    with pytest.raises(SetupError, match=r"lacks 1 of the model's weights, such as score\.weight"):
        load_classifier(Pretrained(str(folder)), tiny.CPU, torch.float32, "rewards.0.model")


def test_a_truncated_file_is_refused(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])
    with pytest.raises(SetupError, match="Cannot load"):
        load_policy(Pretrained(str(folder)), tiny.CPU)


def test_a_folder_without_a_tokenizer_is_refused(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(SetupError, match="tokenizer"):
        load_tokenizer(Pretrained(str(folder)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.T5Config(), "causal language model"),
        (transformers.LlamaConfig(quantization_config={"quant_method": "awq"}), "quantised"),
        (None, "Cannot load"),
    ],
)
def test_other_kinds_of_model_are_refused(config, message, tmp_path):
    if config:
        config.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=message):
        _ = Pretrained(str(tmp_path)).config


def test_end_tokens_come_from_every_source_and_survive_a_contradictory_generation_config(folder, tmp_path):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4], "temperature": 0.1}))
    config = Pretrained(str(folder)).config
    config.eos_token_id = 5
    assert end_token_ids(Pretrained(str(folder)), config, tiny.tokenizer()) == {3, 4, 5, tiny.EOS}
    tiny.save_trained(tiny.build(folder)[1], folder, tmp_path / "saved")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id == [3, 4]


def test_a_large_model_is_saved_in_several_files(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("forge_rl.weights.saving.FILE_BYTES", 100_000)
    tiny.save_trained(tiny.build(folder)[1], folder, tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("model-*.safetensors"))) > 3
    torch.testing.assert_close(tiny.plain(tmp_path / "saved").state_dict(), tiny.plain(folder).state_dict())


@pytest.mark.parametrize(
    ("kind", "settings"), [*((k, {}) for k in tiny.KINDS), ("qwen3", {"tie_word_embeddings": True})]
)
def test_loading_piece_by_piece_equals_from_pretrained(kind, settings, tmp_path):
    tiny.model(kind, **settings).save_pretrained(tmp_path, max_shard_size="200KB")
    source = Pretrained(str(tmp_path))
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = load_policy(source, tiny.CPU)
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(model)), dict(tensors(whole)), rtol=0, atol=0)
    assert probe_first_blocks(WeightFiles(source), source.config, tiny.CPU) == probe(whole, None)


@pytest.mark.parametrize(("kind", "tied"), [("qwen3", False), ("gemma2", True), ("phi", False)])
def test_the_probe_holds_one_block_of_each_kind_and_little_of_the_vocabulary(kind, tied, tmp_path):
    whole = tiny.model(kind, vocab_size=20_000, pad_token_id=19_999, tie_word_embeddings=tied)
    whole.save_pretrained(tmp_path)
    source = Pretrained(str(tmp_path))
    files = WeightFiles(source)
    held = []

    def fill(model, device):
        files.fill(model, device)
        held.append(model.num_parameters())
        assert model(torch.tensor([[19_999]])).logits.isfinite().all()

    assert probe_first_blocks(SimpleNamespace(fill=fill), source.config, tiny.CPU) == choose_attention(whole)
    assert held[0] < whole.num_parameters() / 8


def test_a_missing_folder_and_a_runs_own_folder_are_told_apart(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path / "model")
    with pytest.raises(SetupError, match="there is no such folder"):
        _ = Pretrained(str(tmp_path / "checkpoints" / "step_10")).config
    with pytest.raises(SetupError) as caught:
        _ = Pretrained(str(tmp_path)).config
    assert str(caught.value).endswith(f"name its model: {tmp_path / 'model'}")


def test_a_tied_head_that_is_stored_twice_is_saved_with_its_new_values(folder_of, tmp_path):
    folder = Path(shutil.copytree(folder_of(tie_word_embeddings=True), tmp_path / "model"))
    rewrite_weights(folder, lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()})
    trainer = tiny.build(folder)[1]
    tiny.perturb(trainer)
    tiny.save_trained(trainer, folder, tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert torch.equal(saved[name], trainer.weights()["model.embed_tokens.weight"])


def test_pickled_weights_load_with_lora_too(folder, tmp_path):
    torch.save(expected := load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    trainer = tiny.build(folder, trainer={"lora": {"rank": 2}})[1]
    torch.testing.assert_close(dict(trainer.policy_weights()), expected, rtol=0, atol=0)


def test_yarn_extends_the_context_though_the_config_does_not_say_so(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    folder = tiny.save(tmp_path, rope_scaling=yarn, max_position_embeddings=32)
    generator, *_ = tiny.build(folder)
    assert tiny.sampler_gap(tiny.plain(folder), tiny.sample(generator, tiny.prompts())) < 1e-4
    with pytest.raises(SetupError, match="context of 128"):
        tiny.build(folder, rollout={"max_new_tokens": 100})


def test_longropes_switch_is_refused_and_its_remedy_works(tmp_path):
    families.save(tmp_path, "phi4_mini", original_max_position_embeddings=40)
    with pytest.raises(SetupError, match=r"exceed 40, where .* LongRoPE .* give short_factor the values"):
        tiny.build(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["rope_scaling"]["short_factor"] = settings["rope_scaling"]["long_factor"]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    generator, *_ = tiny.build(tmp_path)
    assert (
        tiny.sampler_gap(families.plain("phi4_mini", tmp_path), tiny.sample(generator, tiny.prompts())) < 1e-4
    )


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_tied_head_that_differs_from_the_embedding_is_refused(lora, folder_of, tmp_path):
    folder = Path(shutil.copytree(folder_of(tie_word_embeddings=True), tmp_path / "model"))
    rewrite_weights(folder, lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"] + 1})
    with pytest.raises(SetupError, match="Set tie_word_embeddings to false"):
        tiny.build(folder, trainer={"lora": lora})


@pytest.mark.parametrize(("old", "new"), [("model.embed_tokens", "lm_head"), ("model.", "")])
def test_vllm_gets_standard_names_where_a_checkpoint_has_others(old, new, folder_of, tmp_path):
    folder = Path(shutil.copytree(folder_of(tie_word_embeddings=True), tmp_path / "model"))
    standard = load_file(folder / "model.safetensors").keys()
    rewrite_weights(folder, lambda weights: {name.replace(old, new): t for name, t in weights.items()})
    files = WeightFiles(Pretrained(str(folder)))
    assert sorted(name for name, _ in files.key_map.for_vllm(files.tensors())) == sorted(standard)
    assert (
        dict(files.key_map.as_published(files.tensors())).keys()
        == load_file(folder / "model.safetensors").keys()
    )


@pytest.mark.skipif("sarvam_moe" not in transformers.CONFIG_MAPPING, reason="it needs a newer transformers")
def test_a_tensor_that_transformers_splits_is_read_and_joined_again(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    monkeypatch.setitem(tiny.KINDS, "sarvam_moe", sizes | {"num_key_value_heads": 2, "head_dim": 8})
    folder = tiny.save(tmp_path, "sarvam_moe")
    files = WeightFiles(Pretrained(folder))
    stored = load_file(tmp_path / "model.safetensors")
    assert any("query_key_value" in key for key in stored)
    torch.testing.assert_close(dict(files.tensors()), tiny.plain(folder).state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(files.key_map.as_published(files.tensors())), stored, rtol=0, atol=0)


def test_a_pickled_file_that_was_replaced_is_read_afresh(folder):
    (folder / "model.safetensors").unlink()
    for value in (1.0, 2.0):
        (folder / "pytorch_model.bin").unlink(missing_ok=True)
        torch.save({"weight": torch.tensor(value)}, folder / "pytorch_model.bin")
        assert TensorFiles(Pretrained(str(folder))).read("weight") == value
