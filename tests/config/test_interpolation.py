import pytest

from forge_rl.config import load_config


def test_references_see_overrides_defaults_and_the_environment(recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("RECIPE_STEPS", "12")
    monkeypatch.setenv("RECIPE_NAME", "007")
    path = recipe(
        "output_dir: out/${seed}-${trainer.epochs}-${eval.every}\n"
        "eval: {every: '${steps}', sets: {t: {path: '${data.path}', split: test}}}\n"
        "steps: ${oc.env:RECIPE_STEPS}\n"
        "logging: {wandb: {name: '${oc.env:RECIPE_NAME}', group: '${seed}', tags: '${rollout.stop}'}}\n"
        r"rollout: {stop: ['\${x}', '${..group_size}']}",
        "sub/r.yaml",
    )
    config = load_config(path, ["seed=4", "data.path=./rows"])
    assert config.output_dir == f"{tmp_path}/sub/out/4-1-12"
    assert config.eval_sets()["t"].path == f"{tmp_path}/rows"
    wandb = config.logging.wandb
    assert (config.steps, wandb.name, wandb.group, wandb.tags) == (12, "007", "4", ["${x}", "8"])


def doubling(pair):
    lines = [f"    a{n}: {pair.replace('@', f'${{rollout.vllm.a{n - 1}}}')}" for n in range(45, 0, -1)]
    return "\n".join(["rollout:\n  vllm:", *lines, f"    a0: {'x' * 200}"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("steps: ${seed}\nseed: ${steps}", "cycle"),
        ("steps: ${steps}", "cycle"),
        ("rollout: {vllm: {a: '${rollout}'}}", "cycle"),
        ("steps: ${nowhere}", "'nowhere' not found"),
        ("model: a${b", "malformed"),
        ("model: ${oc.env:RECIPE_UNSET}", "needs the environment variable RECIPE_UNSET"),
        ("steps: ${compile}", "must be a whole number, not True"),
        pytest.param(f"model: {'${seed}' * 101}", "over 100 interpolations", id="many"),
        pytest.param(doubling("'@@'"), "add over 50000", id="text bomb"),
        pytest.param(doubling("['@', '@']"), "add over 50000", id="list bomb"),
    ],
)
def test_bad_interpolations(recipe, refusal, text, words):
    assert all(words in line for line in refusal(recipe(text)))
