import json
from unittest.mock import patch

import pytest

import forge_rl
from forge_rl.errors import SetupError
from forge_rl.runs import Run, journal
from tests import tiny
from tests.features import RECIPES

# So high a learning rate makes the held-out loss rise again within a few steps.
SFT = {
    "algorithm": {"name": "sft"},
    "rewards": [],
    "rollout": None,
    "data": {"task": None, "path": f"{RECIPES}/sums.csv"},
    "trainer": {"lr": 0.05, "batch_size": 2},
    "eval": {"holdout": 4, "every": 1, "patience": 2},
    "checkpoint": {"best": "eval/loss", "every": 2, "export_every": 1},
    "steps": 60,
}


def test_the_best_model_is_kept_and_patience_ends_the_run_wherever_it_was_killed(folder_of, tmp_path, capsys):
    class Killed(BaseException):
        pass

    def train(name, **changes):
        return forge_rl.train(tiny.config(folder_of(), output_dir=str(tmp_path / name), **SFT | changes))

    folder, last = train("whole")
    losses = [row["eval/loss"] for row in journal.all_metrics(folder)]
    best = losses.index(min(losses))
    assert 0 < best == last["step"] - 2 < 58
    kept = {path.name: path.read_bytes() for path in (folder / "best").iterdir()}
    assert json.loads(kept["best.json"]) == {"step": best, "metric": "eval/loss", "value": losses[best]}
    assert kept["model.safetensors"] == (folder / f"exports/step_{best}/model.safetensors").read_bytes()

    for step in best, best + 1, best + 2:

        def log(self, at, *args, original=Run.log, step=step):
            if at == step:
                raise Killed
            original(self, at, *args)

        with patch.object(Run, "log", log), pytest.raises(Killed):
            train("killed")
    assert train("killed").metrics["step"] == last["step"]
    for part in "best", "model":
        weights = (tmp_path / run / part / "model.safetensors" for run in ("whole", "killed"))
        assert len({path.read_bytes() for path in weights}) == 1

    capsys.readouterr()
    train("killed")
    assert f"has finished, at step {last['step']}" in capsys.readouterr().err
    assert train("killed", eval=SFT["eval"] | {"patience": 3}).metrics["step"] > last["step"]


def test_only_evaluations_that_are_due_and_alike_are_compared(folder_of, tmp_path, capsys):
    def train(steps, **evaluation):
        sections = {"trainer": {"lr": 0.0, "batch_size": 2}, "eval": SFT["eval"] | {"every": 2} | evaluation}
        forge_rl.train(
            tiny.config(folder_of(), output_dir=str(tmp_path), **SFT | sections | {"steps": steps})
        )
        return journal.last_metrics(tmp_path)["step"], json.loads((tmp_path / "best/best.json").read_text())[
            "step"
        ]

    assert [train(3), train(20), train(20, limit=1, patience=3)] == [(3, 0), (4, 0), (12, 6)]
    assert "eval.limit has changed" in capsys.readouterr().err


def test_a_metric_that_is_not_logged_is_refused_before_the_first_step(folder_of, tmp_path):
    config = tiny.config(folder_of(), output_dir=str(tmp_path), **SFT | {"checkpoint": {"best": "eval/los"}})
    with pytest.raises(SetupError, match="Did you mean `eval/loss`"):
        forge_rl.train(config)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["~eval", "eval.patience=2"], "counts evaluations, and there are none"),
        (["~eval", "checkpoint.best=eval/reward"], "there are none"),
        (["eval.every=null", "eval.patience=2"], "Set eval.every"),
        (["rewards.0.weight=0", "eval.patience=2"], "nothing to watch"),
        (["checkpoint.best=true"], "is not a switch"),
        (["logging.mlflow=false"], "is not a switch"),
        (["checkpoint.best_is=lowest"], "Name a metric"),
    ],
)
def test_settings_that_could_have_no_effect_are_refused(overrides, words):
    with pytest.raises(SetupError, match=words):
        forge_rl.load_config("smollm2_135m", overrides)


def test_rollouts_are_written_at_every_other_step(folder_of, tmp_path):
    sections = {"logging": {"rollouts_every": 2}, "checkpoint": {"best": "reward/mean"}}
    forge_rl.train(tiny.config(folder_of(), steps=5, output_dir=str(tmp_path), **sections))
    (path,) = (tmp_path / "rollouts").iterdir()
    assert {json.loads(line)["step"] for line in path.read_text().splitlines()} == {2, 4}
    rewards = [row["reward/mean"] for row in journal.all_metrics(tmp_path)]
    assert json.loads((tmp_path / "best/best.json").read_text())["step"] == 1 + rewards.index(max(rewards))
