import os
import re
import shlex
from pathlib import Path

import pytest

import forge_rl
from forge_rl.cli import main
from forge_rl.errors import SetupError
from forge_rl.models.hardware import Hardware
from forge_rl.planning import blueprint_for
from tests import tiny
from tests.sizing.test_memory import MODELS


@pytest.fixture
def plan(tmp_path, capsys):
    """The command's status and output, for a model of which there is nothing but config.json."""
    MODELS["Qwen/Qwen3-8B"].save_pretrained(tmp_path)

    def plan(recipe, *arguments):
        status = main(["plan", "--config", recipe, f"model='{tmp_path}'", *arguments])
        return status, "".join(capsys.readouterr())

    return plan


def row(text, part):
    return re.search(rf"^  {part} +([-\d. ]+)$", text, re.MULTILINE)[1].split()


def test_the_8b_recipe_in_words(plan):
    status, text = plan("qwen3_8b", "--gpu-memory", "80GB")
    assert status == 0
    for words in (
        "8,190,735,360 parameters",
        "32 prompts x 8 = 256 completions",
        "vllm engine: vLLM compiles its kernels, and captures CUDA graphs",
        "GPU 0-3: trainer",
        "GPU 7: generator replica 3",
        "none has been measured on a GPU",
        "It fits",
    ):
        assert words in text
    # A quarter of 7.63 Gi parameters, at 4, 8, 4 and 2 bytes.
    found = [row(text, part) for part in ("master weights", "optimiser", "gradients", "reference")]
    assert found == [["7.63", "-"], ["15.26", "-"], ["7.63", "-"], ["3.81", "-"]]
    assert "trainer: eager, but for the attention kernel" in plan("qwen3_8b", "compile=false")[1]


@pytest.mark.parametrize(
    ("arguments", "among"),
    [
        (["cluster=null", "--gpu-memory=80GB"], "trainer.lora.rank=16"),
        (["cluster=null", "--gpu-memory=24GB"], "rollout.engine=torch trainer.lora.rank=16"),
        (["--gpu-memory=48GB"], "cluster.trainer.shards=8"),
    ],
)
def test_each_remedy_makes_it_fit(plan, arguments, among):
    status, text = plan("qwen3_8b", *arguments)
    remedies = [
        line.strip() for line in text.partition("would make it fit:\n")[2].splitlines() if line[0] == " "
    ]
    assert status == 2
    assert any(among in remedy for remedy in remedies), text
    assert [plan("qwen3_8b", *arguments, *shlex.split(remedy, comments=True))[0] for remedy in remedies] == [
        0
    ] * len(remedies)


def test_lora_trains_what_peft_would(plan):
    status, text = plan("qwen3_8b_lora", "--gpu-memory", "23034MiB")
    assert (status, "trains 43,646,976 more" in text) == (0, True)
    assert "reference" not in text.partition("Memory in")[2]


@pytest.mark.parametrize(
    "arguments", [["--gpu-memory", "lots"], ["--gpu-memory=23034"], ["--gpu-memory=8GB", "device=cpu"]]
)
def test_a_size_that_makes_no_sense_is_refused(plan, arguments):
    status, text = plan("qwen3_8b", *arguments)
    assert (status, "--gpu-memory" in text) == (2, True)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-1.7B", 1_720_574_976),
        ("Qwen3-8B", 8_190_735_360),
        ("Qwen3-32B", 32_762_123_264),
        ("Llama-3.1-8B", 8_030_261_248),
    ],
)
def test_published_configs_give_the_published_counts(name, count):
    if not (data := os.environ.get("FORGE_RL_TEST_DATA")):
        pytest.skip("FORGE_RL_TEST_DATA does not name a folder with models/")
    config = forge_rl.load_config("qwen3_8b", [f"model='{Path(data, 'models', name)}'"])
    assert blueprint_for(config).size.parameters == count


def test_training_warns_alike_before_it_reads_weights_and_refuses_what_cannot_fit(
    tmp_path, monkeypatch, capsys
):
    tiny.save(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    config = tiny.config(tmp_path / "model", output_dir=str(tmp_path / "run"))
    for capacity, words in (2**28, "Cannot load"), (2**20, "does not fit"):
        monkeypatch.setattr(Hardware, "of", lambda device, size=capacity: Hardware(device, size, False))
        with pytest.raises(SetupError, match=words):
            forge_rl.train(config)
    assert capsys.readouterr().err.count("warning: By estimate") == 1
