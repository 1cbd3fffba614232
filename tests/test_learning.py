"""Runs of the real model, through the command line. Each takes minutes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import transformers

from forge_rl import load_config
from forge_rl.data import load_prompts
from forge_rl.rewards import math_equal

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[1] / "configs"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTIAL = "rollout.partial=true rollout.max_staleness=4"


def logged(recipe, folder, *overrides):
    """The metrics of the first evaluation, and of each step."""
    command = [sys.executable, "-m", "forge_rl.main", "--config", recipe, f"output_dir='{folder}'"]
    subprocess.run([*command, *overrides], check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def findings(folder):
    return {finding["id"] for finding in json.loads((folder / "findings.json").read_text())}


def run(config, folder, *overrides):
    metrics = logged(CONFIGS / config, folder, *overrides)
    assert not any(step.get("compile/new_graphs") for step in metrics)
    report = json.loads((folder / "compile.json").read_text())
    compiled = {consumer: observed["compiled"] for consumer, observed in report.items()}
    consumers = ["trainer", "reference", "generator", *["reward/sentiment"] * ("sentiment" in config)]
    assert compiled == dict.fromkeys(consumers, "compile=false" not in overrides)
    return metrics


def gaps(metrics):
    return [step["rollout/logprob_gap"] for step in metrics if "rollout/logprob_gap" in step]


def accuracy_in_plain_transformers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = load_prompts(load_config("smollm2_135m"), tokenizer, True).eval_sets["test"]
    chats = [list(prompt.messages) for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return sum(math_equal(text, prompt.answer) for text, prompt in zip(texts, prompts, strict=True)) / len(
        texts
    )


@pytest.fixture(scope="module")
def untrained_accuracy():
    return accuracy_in_plain_transformers(SMOL)


@pytest.mark.parametrize(
    "override",
    [
        "seed=0",
        "seed=1",
        "seed=2",
        "compile=false",
        "trainer.precision=fp8",
        PARTIAL,
        pytest.param("rollout.engine=vllm", marks=pytest.mark.vllm),
        pytest.param(f"{PARTIAL} rollout.engine=vllm", marks=pytest.mark.vllm),
        pytest.param("cluster.trainer.shards=1 rollout.max_staleness=1", marks=pytest.mark.cluster),
    ],
)
def test_the_quick_start_learns(override, untrained_accuracy, tmp_path, tmp_path_factory, monkeypatch):
    if override.startswith("seed"):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("cold")))
    start = time.monotonic()
    metrics = run("smollm2_135m.yaml", tmp_path, *override.split())
    print(f"{override}: {time.monotonic() - start:.0f} s, largest gap {max(gaps(metrics)):.3f}")
    # In fp32 the first updates move the policy furthest, as bf16 rounds most of each away. Samples that are
    # four of those updates old are then truly off-policy, and the run says so.
    lags_far = PARTIAL in override
    rounding = 0.3 if "fp8" in override else 0.05
    with_lag = 0.4 if lags_far else 0.3
    assert gaps(metrics)[0] < rounding  # the first step has no lag
    assert max(gaps(metrics)) < (with_lag if "staleness" in override else rounding)
    accuracy = accuracy_in_plain_transformers(tmp_path / "model")
    curve = [step["eval/reward"] for step in metrics if "eval/reward" in step]
    print(f"{override}: eval/reward {curve}; in plain transformers {untrained_accuracy} to {accuracy}")
    assert curve[-1] - curve[0] >= 0.25
    assert accuracy - untrained_accuracy >= 0.25
    assert findings(tmp_path) <= ({"sampler_gap"} if lags_far else set())


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ("smollm2_135m.yaml", "algorithm.name=dr_grpo"),
        ("smollm2_135m.yaml", "algorithm.name=dapo trainer.minibatches=2"),
        ("smollm2_135m.yaml", "algorithm.name=gspo trainer.minibatches=2"),
        ("smollm2_135m.yaml", "algorithm.name=cispo trainer.minibatches=2"),
        ("smollm2_135m.yaml", "algorithm.name=rloo"),
        ("smollm2_135m.yaml", "algorithm.name=reinforce_pp"),
        ("smollm2_135m.yaml", "trainer.lora.rank=16 trainer.lr=2e-4"),
        ("../recipes/sentiment.yaml", ""),
        ("../recipes/two_sums.yaml", ""),
    ],
)
def test_each_method_learns(config, override, tmp_path):
    metrics = run(config, tmp_path, "steps=10", "checkpoint.every=null", *override.split())
    before, after = metrics[0]["eval/reward"], metrics[-1]["eval/reward"]
    print(
        f"{config} {override}: eval/reward {before:.3f} to {after:.3f}, largest gap {max(gaps(metrics)):.3f}"
    )
    assert after - before >= 0.15
    assert findings(tmp_path) == ({"cut_off"} if "sentiment" in config else set())  # it grades fragments
    if "lora" in override:
        print(
            f"merged, in plain transformers: {(merged := accuracy_in_plain_transformers(tmp_path / 'model'))}"
        )
        assert merged - before >= 0.15


@pytest.mark.parametrize("seed", [0, 1])
def test_an_agent_learns_through_the_endpoint(seed, tmp_path):
    metrics = run("../recipes/agent.yaml", tmp_path, f"seed={seed}")
    assert metrics[-1]["eval/reward"] - metrics[0]["eval/reward"] >= 0.25
    assert not findings(tmp_path)


def test_a_format_that_earns_nothing_under_grpo_is_learnt_after_sft(tmp_path):
    assert not any(step.get("reward/format") for step in logged("tagged", tmp_path / "alone", "steps=3"))
    assert "no_signal" in findings(tmp_path / "alone")
    logged("sft", tmp_path / "sft")
    assert not findings(tmp_path / "sft")
    assert logged("tagged", tmp_path / "rl", f"model='{tmp_path}/sft'")[-1]["eval/test/format"] > 0.9


def test_dpo_learns_a_simple_preference(tmp_path):
    assert logged("dpo", tmp_path)[-1]["eval/dpo/accuracy"] > 0.8
    assert not findings(tmp_path)


def test_a_student_closes_two_thirds_of_the_gap_to_its_teacher(tmp_path):
    teacher = logged("smollm2_135m", tmp_path / "sums")[-1]["eval/test/math"]
    first, *_, last = logged("distill", tmp_path / "student", f"algorithm.teacher='{tmp_path}/sums'")
    assert last["eval/test/math"] - first["eval/test/math"] >= 2 / 3 * (teacher - first["eval/test/math"])
    assert not findings(tmp_path / "student")


def run_scaled_down(folder, *overrides):
    if not (data := os.environ.get("FORGE_RL_TEST_DATA")):
        pytest.skip("FORGE_RL_TEST_DATA does not name a folder with gsm8k/train.jsonl")
    here = [f"model={SMOL}", "device=cpu", f"data.path='{data}/gsm8k/train.jsonl'"]
    sizes = ["steps=3", "rollout.prompts_per_step=2", "rollout.group_size=4", "rollout.max_new_tokens=32"]
    metrics = run("qwen3_8b.yaml", folder, *here, *sizes, *overrides)
    assert [step["step"] for step in metrics] == [1, 2, 3]
    print(f"{overrides}: rollout/logprob_gap {gaps(metrics)}, kl {[step['kl'] for step in metrics]}")
    # In fp32 the first gap is next to nothing, and a lag of one small update is more.
    assert max(gaps(metrics)) < min(0.05, max(0.005, 1.5 * gaps(metrics)[0]))
    return metrics


def test_the_8b_recipe_runs_scaled_down_in_one_process(tmp_path):
    metrics = run_scaled_down(tmp_path, "cluster=null", "rollout.engine=torch")
    assert [step["rollout/staleness"] for step in metrics] == [0, 1, 1]


@pytest.mark.vllm
@pytest.mark.cluster
class TestThe8bRecipeOnTwoShardsAndVllm:
    LAYOUT = ("cluster.trainer.shards=2", "cluster.generator.replicas=1")

    def test_as_shipped(self, tmp_path):
        metrics = run_scaled_down(tmp_path, *self.LAYOUT)
        assert [step["rollout/staleness"] for step in metrics] == [0, 1, 1]
        assert json.loads((tmp_path / "compile.json").read_text())["generator"]["engine"] == "vllm"

    def test_the_gap_stays_level_through_large_updates(self, tmp_path):
        """Without a lag, which would be a true gap. The reward is one that every group differs in."""
        (tmp_path / "reward.py").write_text("def length(sample):\n    return len(sample.completion)\n")
        reward = f"rewards=[{{function:'{tmp_path}/reward.py:length'}}]"
        large = ["trainer.lr=1e-4", "trainer.warmup_steps=0", "rollout.max_staleness=0", reward]
        # Log-probs have then moved by about sqrt(2 x 0.02) = 0.2, which old weights would show as the gap.
        assert run_scaled_down(tmp_path / "run", *self.LAYOUT, *large)[-1]["kl"] > 0.02
