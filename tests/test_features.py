"""With each feature on: no late graph, the same gradient in any row, and resuming equals never stopping."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import forge_rl
from tests import features, tiny


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def consumers_of(name):
    """What the flag must compile."""
    others = {"sft": set(), "dpo": {"reference"}, "distill": {"teacher", "generator"}}
    method = name.partition("+")[0]
    if method in others:
        return {"trainer"} | others[method]
    names = set(name.split("+"))
    reference = {"reference"} if names & {"rloo", "reinforce_pp", "lora"} else set()
    return {"trainer", "generator"} | reference | ({"reward/judge"} if "model" in names else set())


ALONE = [
    pytest.param(name, marks=pytest.mark.slow) for name in features.NAMES if name not in features.COMBINED
]
TRAINED_TOWER = pytest.param("rloo+images+train_vision", marks=pytest.mark.slow)
PAUSED_SCREENS = pytest.param("gspo+images+screens+partial", marks=pytest.mark.slow)
ROUTES = [pytest.param(n, marks=pytest.mark.slow) for n in ("moe+schema", "rloo+moe+episodes+partial+lora")]


def test_every_feature_is_among_the_quick_tests():
    assert sorted("+".join(features.COMBINED).split("+")) == sorted(features.NAMES)


@pytest.mark.parametrize("name", [*features.COMBINED, *ALONE, TRAINED_TOWER, PAUSED_SCREENS, *ROUTES])
def test_the_promises_hold(name, tmp_path, aot_eager):
    def train(output, compile=False, **changes):
        config = features.config(name, tmp_path, compile, output_dir=str(tmp_path / output), **changes)
        return forge_rl.train(config).folder

    def outcome(run):
        steady = [
            {k: v for k, v in m.items() if not k.startswith(("time/", "memory/"))}
            for m in lines(run / "metrics.jsonl")
        ]
        files = sorted(
            [
                *run.glob("checkpoints/step_3/*.safetensors"),
                *run.glob("rollouts/*"),
                *run.glob("model/*.safetensors"),
            ]
        )
        return steady, [path.read_bytes() for path in files]

    def gradient_average(run):
        """After two steps. By the third, rounding may have changed a sampled token."""
        state = load_file(run / "checkpoints" / "step_2" / "optimizer.safetensors")
        return {key: tensor for key, tensor in state.items() if key.endswith(".exp_avg")}

    whole = train("whole", checkpoint={"every": 1, "keep": 2})
    assert any(step.get("grad_norm", 0) > 0 for step in lines(whole / "metrics.jsonl"))

    if "moe" in name:  # with equal weights the trainer would choose the recorded routes, and with a lag not
        first, *later = (step["moe/rerouted"] for step in lines(whole / "metrics.jsonl")[-3:])
        assert first == 0 or "gspo" in name  # whose second minibatch has a lag
        assert any(later) == (name not in ("moe", "moe+schema"))

    # Killed after step 3 was trained, but before it was saved.
    resumed = shutil.copytree(whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("step_3", "model"))
    assert (resumed / "checkpoints/step_2").is_dir()
    identity = json.loads((resumed / "run.json").read_text())
    (resumed / "run.json").write_text(json.dumps(identity | {"finished": None}))
    assert "screens" not in name or any(resumed.glob("checkpoints/step_2/images/*"))
    assert outcome(train("resumed")) == outcome(whole)

    wide = train("wide", True, trainer={"row_tokens": 384}, checkpoint={"every": 2})
    assert [step["compile/new_graphs"] for step in lines(wide / "metrics.jsonl")[-3:]] == [0, 0, 0]
    report = json.loads((wide / "compile.json").read_text())
    assert all(consumer["compiled"] for consumer in report.values())
    assert set(report) == consumers_of(name)
    tolerance = 3e-2 if "fp16" in name else 1e-3
    assert tiny.worst_relative_error(gradient_average(wide), gradient_average(whole)) < tolerance


@pytest.mark.slow
def test_sft_on_a_runs_rollouts_reads_their_pictures(tmp_path):
    run = forge_rl.train(features.config("images+screens", tmp_path, steps=1, output_dir=f"{tmp_path}/run"))
    (path,) = run.folder.glob("rollouts/*")
    sft = {
        "data": {"path": str(path), "min_reward": 0},
        "trainer": {"row_tokens": 256},
        "eval": {"holdout": None},
    }
    config = features.config("sft+images", tmp_path, steps=1, output_dir=f"{tmp_path}/sft", **sft)
    shown = (forge_rl.train(config).folder / "first_row.json").read_text().count("<image: ")
    first = next(row for row in lines(path) if not row["truncated"])
    assert shown == sum(len(each.get("images", ())) for each in first["opening"] + first["messages"]) > 2


def test_a_step_in_which_every_group_is_filtered_ends_at_its_bound(tmp_path, capsys):
    never = [{"builtin": "regex", "args": {"pattern": "impossible"}}]
    run, last = forge_rl.train(
        features.config("dapo", tmp_path, steps=1, rewards=never, output_dir=str(tmp_path / "run"))
    )
    assert (last["rollout/rounds"], last["rollout/kept_groups"], last["grad_norm"]) == (4, 0, 0)
    assert "trained on nothing" in capsys.readouterr().err
    assert [row["advantage"] for row in lines(next(run.glob("rollouts/*")))] == [None] * 4 * 3 * 2
