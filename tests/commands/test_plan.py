import json
import os
import re
import shlex
from pathlib import Path

import pytest

import forge_rl
from forge_rl.cli import main
from forge_rl.commands.plan import blueprint_for
from forge_rl.config import Config
from forge_rl.errors import SetupError
from forge_rl.system.hardware import Hardware
from forge_rl.system.memory import GIB
from tests import tiny
from tests.published import MODELS, qwen3, qwen3_5_35b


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
    # A quarter of 7.63 Gi parameters, at 4, 8, 4 and 2 bytes. The head's whole gradient adds 3.48.
    found = [row(text, part) for part in ("master weights", "optimiser", "gradients", "reference")]
    assert found == [["7.63", "-"], ["15.26", "-"], ["11.11", "-"], ["3.81", "-"]]
    assert "trainer: eager, but for the attention kernel" in plan("qwen3_8b", "compile=false")[1]


@pytest.mark.parametrize(
    ("arguments", "among"),
    [
        (["cluster=null", "--gpu-memory=80GB"], "trainer.lora.rank=16"),
        (["cluster=null", "--gpu-memory=24GB"], "rollout.engine=torch trainer.lora.rank=16"),
        (["cluster=null", "--gpu-memory=12GB"], "trainer.lora.rank=16 trainer.lora.base=nf4"),
        (["cluster=null", "--gpu-memory=141GB"], "trainer.optimizer.name=adamw_8bit"),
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


def test_a_mixture_is_advised_to_split_its_experts(plan, tmp_path):
    qwen3_5_35b(4).save_pretrained(tmp_path)
    arguments = "qwen3_5_35b_a3b_full", "cluster.trainer={expert_parallel:1,gathered_blocks:0}"
    assert "Advised: cluster.trainer.expert_parallel=16, for " in plan(*arguments)[1]
    assert '"advised_expert_parallel": 16' in plan(*arguments, "--format=json")[1]
    text = plan("qwen3_5_35b_a3b_full")[1]
    assert "A worker runs 16 of them, and has room for 4 times" in text
    assert "Advised: cluster" not in text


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


def test_a_cache_that_fills_the_device_is_not_called_a_need(plan):
    status, text = plan("qwen3_8b_lora", "--gpu-memory=24GB")
    assert (status, "More memory would let it hold" in text) == (0, True)
    assert "It fits in 24.0 GiB, and the KV cache takes all that is to spare." in text


def test_the_plan_as_json(plan):
    status, text = plan("qwen3_8b", "--gpu-memory=80GB", "--format=json", "checkpoint.keep=1")
    found = json.loads(text[: text.rindex("}") + 1])
    assert (status, found["fits"], found["row_tokens"], found["activation_checkpointing"]) == (
        0,
        True,
        4608,
        False,
    )
    # Two checkpoints during a save, at 12 bytes a parameter, and two best models and the final one at 2.
    assert found["disk_bytes"] == (2 * 12 + 3 * 2) * 8_190_735_360
    status, text = plan("qwen3_8b", "--gpu-memory=24GB", "--format=json")
    assert (status, '"fits": false' in text) == (2, True)


def test_the_users_own_size_of_vllms_cache_is_followed(plan):
    assert row(plan("qwen3_8b", f"rollout.vllm.kv_cache_memory_bytes={5 * GIB}")[1], "KV cache") == [
        "-",
        "5.00",
    ]
    assert row(plan("qwen3_8b", "rollout.vllm.gpu_memory_utilization=0.5")[1], "total")[1] == "40.00"
    status, text = plan("qwen3_8b", "rollout.vllm.gpu_memory_utilization=0.1")
    assert (status, "too small for one sequence" in text) == (2, True)


def test_the_blocks_that_stay_gathered_can_be_set(plan):
    assert "36 of the 36 blocks stay gathered" in plan("qwen3_8b")[1]
    assert "5 of the 36 blocks stay gathered" in plan("qwen3_8b", "cluster.trainer.gathered_blocks=5")[1]
    status, text = plan("qwen3_8b", "cluster.trainer.gathered_blocks=37")
    assert (status, "The model has 36 blocks" in text) == (2, True)


def test_a_row_without_room_for_any_prompt_gets_the_size_that_holds_them_all(plan):
    sizes = "data.max_prompt_tokens=512", "rollout.max_new_tokens=2048"
    status, text = plan("qwen3_8b", *sizes, "trainer.row_tokens=2048")
    assert (status, "Set it to 2560" in text) == (2, True)


def test_generators_are_split_only_as_vllm_can_split_them(plan, tmp_path):
    status, text = plan("qwen3_8b", "cluster.generator.tensor_parallel=3")
    assert (status, "cannot be split 3 ways" in text) == (2, True)
    # Beyond one device for each of the 8 KV heads, a device's share of a sequence stops falling.
    size = f"rollout.vllm.kv_cache_memory_bytes={20 * GIB}"
    texts = [plan("qwen3_8b", size, f"cluster.generator.tensor_parallel={ways}")[1] for ways in (4, 8, 16)]
    four, eight, sixteen = (int(re.search(r"KV cache holds (\d+) sequences", text)[1]) for text in texts)
    assert (2 * four, sixteen) == (pytest.approx(eight, abs=1), eight)
    for heads, offered in (32, True), (9, False):
        model = qwen3(4096, 12288, 36, heads, tied=False)
        model.num_key_value_heads = heads
        model.save_pretrained(tmp_path)
        text = plan("qwen3_8b", "cluster.trainer.shards=64", "trainer.lora.rank=16", "--gpu-memory=12GB")[1]
        assert ("cluster.generator.tensor_parallel=" in text) == offered, text


def test_the_workers_of_a_private_cpu_cluster_must_fit_together(folder_of, monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda device: Hardware(device, 3 * GIB, False))
    # Each worker takes a little over 0.6 GiB, and there is a generator too.
    clusters = [{"trainer": {"shards": 2}}, {"trainer": {"shards": 4}}]
    clusters += [clusters[1] | {"address": "auto"}]
    plans = [blueprint_for(tiny.config(folder_of(), cluster=cluster)).plan for cluster in clusters]
    assert [each.fits for each in plans] == [True, False, True]
    assert plans[1].neighbours == {"trainer": 4, "generator": 1}


@pytest.mark.parametrize(("recipe", "advised"), [("qwen3_8b", "split"), ("qwen3_8b_colocated", "colocated")])
def test_both_layouts_of_a_node_are_compared(recipe, advised, plan):
    def as_json(*overrides):
        return json.JSONDecoder().raw_decode(plan(recipe, *overrides, "--format=json")[1])[0]

    facts = as_json()
    assert (facts["layouts"].keys(), facts["advised_layout"]) == ({"split", "colocated"}, advised)
    for layout in facts["layouts"].values():
        own = as_json(*shlex.split(layout["overrides"]))
        assert (own["fits"], own["peak_bytes"]) == (True, layout["peak_bytes"])
    assert f"Advised: {advised}" in plan(recipe)[1]


def test_context_parallelism_is_offered_for_a_row_that_does_not_fit(plan):
    long = "rollout.max_new_tokens=32000", "trainer.activation_offload=false", "--gpu-memory=40GB"
    status, text = plan("qwen3_8b_colocated", *long)
    offer = next(line for line in text.splitlines() if "context_parallel=" in line)
    assert (status, plan("qwen3_8b_colocated", *long, *re.findall(r"[\w.]+=\w+", offer))[0]) == (2, 0)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["cluster.trainer.context_parallel=3"], "context_parallel.*heads"),
        (
            ["cluster.trainer.context_parallel=16", "trainer.row_tokens=4224"],
            "Set trainer.row_tokens to 4352",
        ),
        (["cluster.colocate=true", "cluster.generator.replicas=5"], "Use at most 4"),
        (
            ["cluster.colocate=true", "cluster.generator.tensor_parallel=3"],
            "must divide the trainer's devices",
        ),
        (["cluster.trainer.offload=true"], "Set `colocate: true`"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_by_name(overrides, words, plan):
    status, text = plan("qwen3_8b", *overrides)
    assert (status, bool(re.search(words, text))) == (2, True), text


def test_without_a_limit_it_plans_for_the_rows_that_are_there(folder_of, tmp_path, caplog):
    def longest(**data):
        data = {"path": str(tmp_path / "rows.jsonl"), **data}
        config = Config(compile=False, model=str(folder_of()), data=data, algorithm={"name": "sft"})
        return blueprint_for(config).plan.longest_example

    assert longest() == 2048
    assert "cannot be measured" in caplog.text
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Q", "completion": "x" * 3000}))
    assert longest() == 3002
    assert longest(max_tokens=5000) == 5000
