"""A partial run of episodes, whose environment and reward take a random time that no seed decides."""

from tests import tiny

CODE = """
import pathlib, random, time
HERE = pathlib.Path(__file__).parent

def pause(mark):
    time.sleep(random.SystemRandom().uniform(0, 0.01))
    if (HERE / "training").exists():
        (HERE / mark).touch()

class Game:
    def reset(self, row, seed): self.total = seed % 7
    def step(self, message):
        pause("answered")
        self.total += len(message)
        return str(self.total % 10), self.total % 3

def reward(sample):
    pause("scored")
    return len(sample.completion) % 4
"""


def config(folder, name, kind="qwen3", **changes):
    if not (folder / "policy").exists():
        tiny.save(folder / "policy", kind, eos_token_id=tuple(range(256, 300)))
        (folder / "slow.py").write_text(CODE)
    sections = {
        "steps": 5,
        "output_dir": str(folder / name),
        "episodes": {"environment": f"{folder}/slow.py:Game", "max_turns": 3, "concurrency": 2},
        "rewards": [{"builtin": "environment"}, {"function": f"{folder}/slow.py:reward"}],
        "rollout": {"max_new_tokens": 36, "max_staleness": 3, "partial": True, "max_logprob_gap": None},
        "trainer": {"lr": 1e-3},
        "checkpoint": {"every": 1},
    }
    sections |= {k: sections.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
    return tiny.config(folder / "policy", **sections)
