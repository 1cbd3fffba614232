import forge_rl
from tests import tiny


def test_a_failed_call_in_a_set_of_one_prompt_is_counted_and_ends_no_run(folder_of, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(sample): return len(sample.completion) / (sample.source == 'data')"
    )
    sections = {
        "rewards": [{"function": f"{tmp_path}/mine.py:f"}],
        "eval": {"limit": 1, "sets": {"test": {"split": "test"}}},
    }
    config = tiny.config(folder_of(), steps=1, output_dir=str(tmp_path / "run"), **sections)
    metrics = forge_rl.train(config).metrics
    assert (metrics["step"], metrics["eval/test/errors"], metrics["reward/errors"]) == (1, 1, 0)
