import json

import pytest

import forge_rl
from forge_rl.cli import main
from forge_rl.config import dump_config
from forge_rl.system.hardware import Hardware
from tests import features, tiny

EVAL = {"limit": 12, "sets": {"test": {"split": "test"}}, "samples": 4, "temperature": 1.0}


@pytest.mark.parametrize(
    ("names", "engine", "saved"),
    [
        ("gspo", "torch", ["model", "checkpoints/step_3"]),
        ("lora+model", "torch", ["adapter", "checkpoints/step_3"]),
        ("episodes", "torch", ["model"]),
        pytest.param("lora", "vllm", ["adapter"], marks=pytest.mark.vllm),
    ],
)
def test_it_scores_what_a_run_saved_as_the_run_did(names, engine, saved, tmp_path, capsys):
    sections = {"eval": EVAL, "trainer": {"lr": 3e-2}, "rollout": {"engine": engine}}
    run, last = forge_rl.train(features.config(names, tmp_path, output_dir=str(tmp_path / "run"), **sections))
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    assert first["eval/reward"] != pytest.approx(last["eval/reward"], abs=1e-3)
    for index, model in enumerate(saved):
        output = tmp_path / f"eval {index}"
        assert (
            main(
                ["eval", "--config", str(run / "config.yaml"), f"model='{run / model}'", f"--output={output}"]
            )
            == 0
        )
        summary = json.loads((output / "summary.json").read_text())["sets"]["test"]
        rows = [json.loads(line) for line in (output / "completions.jsonl").read_text().splitlines()]
        assert summary["reward"] == pytest.approx(last["eval/reward"], abs=1e-4)
        assert summary["interval"][0] <= summary["reward"] <= summary["interval"][1]
        assert summary["pass_at"]["1"] == pytest.approx(sum(row["reward"] >= 1 for row in rows) / 48)
        assert (len(rows), {row["source"] for row in rows}) == (48, {"test"})
        assert (
            f"test, 12 prompts: mean reward {summary['reward']:.3f} (95% interval" in capsys.readouterr().out
        )


def test_refusals_come_before_any_work_and_lose_nothing(folder_of, tmp_path, capsys):
    (recipe := tmp_path / "r.yaml").write_text(dump_config(tiny.config(folder_of())))
    assert main(["eval", "--config", str(recipe)]) == 2
    assert "nothing to evaluate on" in capsys.readouterr().err
    assert main(["eval", "--config", str(recipe), "eval.holdout=2", "--output", str(tmp_path)]) == 2
    assert "it is not empty" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [recipe]


def test_an_environment_that_is_down_gives_no_score(tmp_path, capsys):
    (tmp_path / "game.py").write_text(
        "class Game:\n    def reset(self, row, seed): 1 / 0\n    step = lambda *_: 0"
    )
    model = tiny.save(tmp_path / "model", eos_token_id=tuple(range(300)))  # so that no turn is cut off
    config = tiny.config(model, episodes={"environment": f"{tmp_path}/game.py:Game"}, eval={"holdout": 2})
    (recipe := tmp_path / "r.yaml").write_text(dump_config(config))
    assert main(["eval", "--config", str(recipe), f"--output={tmp_path}/e"]) == 1
    assert "The environment failed in all 2 episodes" in capsys.readouterr().err


def test_a_checkpoint_keeps_its_runs_precision_and_naming_the_run_alone_is_pointed_out(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sections = {
        "eval": EVAL,
        "trainer": {"precision": "bf16"},
        "steps": 1,
        "output_dir": str(tmp_path / "run"),
    }
    forge_rl.train(features.config("cispo", tmp_path, **sections))
    monkeypatch.setattr(Hardware, "of", lambda device: Hardware(device, 2**34, False))
    for extra, words in ([], "and not the run"), (["model=./run/checkpoints/step_1"], "on cpu, bfloat16"):
        capsys.readouterr()
        assert main(["eval", "--config", "run/config.yaml", "trainer.precision=auto", *extra]) == 0
        assert words in capsys.readouterr().err
    assert len(list(tmp_path.glob("evals/config/*/summary.json"))) == 2


def test_a_run_in_the_default_folder_is_pointed_out_and_its_training_rows_are_refused(
    folder_of, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in "rows", "other":
        lines = [json.dumps({"prompt": f"{name} {number}"}) for number in range(12)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    data = {"task": None, "path": str(tmp_path / "rows.jsonl")}
    run, _ = forge_rl.train(tiny.config(folder_of(), steps=1, data=data, eval={"holdout": 3}))
    model = f"model='{run / 'model'}'"
    for overrides, status, words in [
        ([], 0, "and not the run"),
        ([model, "eval.holdout=4"], 2, "held out 3 of these rows and trained on the rest"),
        ([model, "data.path=other.jsonl", "eval.sets.old.path=rows.jsonl"], 2, "trained on these rows"),
        ([model, "data.max_prompt_tokens=99"], 0, "had another data.max_prompt_tokens"),
        ([model, "eval.holdout=4", "eval.limit=3"], 0, None),
        ([model, "eval.holdout=4", "data.path=other.jsonl"], 0, None),
    ]:
        capsys.readouterr()
        assert main(["eval", "--config", str(run / "config.yaml"), *overrides]) == status, overrides
        said = capsys.readouterr().err
        assert words in said if words else "warning" not in said, said
    # Training from that model is only warned of, as its evaluation may not matter.
    for holdout in 3, 4:
        again = [f"model='{run}'", f"eval.holdout={holdout}", f"output_dir=next{holdout}"]
        assert main(["train", "--config", str(run / "config.yaml"), *again]) == 0
        assert ("held out 3 of these rows" in capsys.readouterr().err) == (holdout == 4)
