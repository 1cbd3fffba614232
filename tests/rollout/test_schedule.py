"""Which weights sample what, in whole runs. Timing changes nothing."""

from dataclasses import replace

import pytest

import forge_rl
from forge_rl.config import RolloutConfig
from forge_rl.errors import RunError
from forge_rl.recipe import resolve
from forge_rl.records import PartialRollout
from forge_rl.rollout.schedule import Rollouts, token_budget
from forge_rl.runs.checkpoints import newest_whole
from forge_rl.session import Session
from tests import features, streaming, tiny
from tests.test_resuming import outcome, rows, stop_after


def test_the_token_budget_of_each_version():
    config = RolloutConfig(max_new_tokens=10, max_staleness=3, partial=True)
    assert [token_budget(config, 8, version) for version in (4, 5, 6, 7)] == [4, 8, 10, 10]
    assert [token_budget(config, step, 0) for step in (1, 2, 3, 4)] == [10, 10, 8, 4]
    with pytest.raises(ValueError, match="max_staleness` of 2 or more"):
        RolloutConfig(partial=True, max_staleness=1)


@pytest.mark.parametrize(
    "kind", ["qwen3", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("lfm2", "qwen3_moe"))]
)
def test_random_delays_and_kills_with_episodes_in_flight_change_no_bit(kind, tmp_path):
    forge_rl.train(whole := streaming.config(tmp_path, "whole", kind))
    stop_after(config := streaming.config(tmp_path, "killed"), 2)
    in_flight = newest_whole(tmp_path / "killed")[1].in_flight
    paused = [m for groups in in_flight.values() for g in groups for m in g if isinstance(m, PartialRollout)]
    assert any(
        member.history and not all(call.stopped for call in member.calls.values()) for member in paused
    )
    forge_rl.train(config)
    assert outcome(config) == outcome(whole)
    assert [row["rollout/staleness"] for row in outcome(whole)[0]] == [0, 1, 2, 3, 3]
    for row in rows(next(tmp_path.glob("whole/rollouts/*"))):
        sampled = [
            span for span in row.get("versions", [[row["tokens"], row["version"]]]) if span[1] is not None
        ]
        assert (sum(length for length, _ in sampled), sampled[0][1]) == (row["tokens"], row["version"])
        assert sampled[-1][1] <= max(0, row["step"] - 2)


def test_an_outage_stops_a_partial_run_before_a_failed_episode_is_stored(tmp_path):
    (tmp_path / "game.py").write_text(
        "import os\nclass Game:\n    def reset(self, row, seed): pass\n    def step(self, message):\n"
        f"        return None, len(message) / os.path.exists('{tmp_path}/up')"
    )
    episodes = {"environment": f"{tmp_path}/game.py:Game", "concurrency": 1}
    config = streaming.config(tmp_path, "run", episodes=episodes, rewards=[{"builtin": "environment"}])
    (tmp_path / "up").touch()
    stop_after(config, 1)
    (tmp_path / "up").unlink()
    with pytest.raises(RunError, match="environment failed in all"):
        forge_rl.train(config)
    (tmp_path / "up").touch()
    forge_rl.train(config)
    assert [row["episodes/errors"] for row in outcome(config)[0]] == [0] * 5


def test_dynamic_sampling_asks_only_for_the_groups_that_it_lacks(tmp_path):
    run = forge_rl.train(features.config("dapo", tmp_path, output_dir=str(tmp_path / "run"))).folder
    logged = rows(next(run.glob("rollouts/*")))
    for step in (1, 2, 3):
        kept = [row["advantage"] is not None for row in logged if row["step"] == step][::2]
        varied = [
            a["reward"] != b["reward"]
            for a, b in zip(logged[::2], logged[1::2], strict=True)
            if a["step"] == step
        ]
        assert kept == varied
        assert len(kept) == 12 or (sum(kept), kept[-1]) == (3, True)
    assert len(logged) > 3 * 3 * 2


def test_a_step_holds_the_groups_of_every_task_and_each_has_seeds_of_its_own(folder_of):
    config = tiny.config(folder_of(), steps=2, rollout={"max_staleness": 1})
    with Session(resolve(config)) as session:
        session.start()
        session.publish(0)
        alone = session.rollouts.collect(1)
        parts = (
            config,
            [*session.tasks, replace(session.tasks[0])],
            session.sampler_for(session.generator),
            {},
            session.timers,
        )
        rollouts = Rollouts(*parts, {})
        groups = rollouts.collect(1)
        assert Rollouts(*parts, rollouts.in_flight(1)).collect(2) == rollouts.collect(2)
    texts = [[each.text for each in group.completions] for group in (*alone, *groups)]
    assert [group.prompt for group in groups] == [group.prompt for group in alone] * 2
    assert texts[:2] == texts[2:4] != texts[4:]
