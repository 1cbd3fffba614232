"""A task as a forge_rl recipe. All that the workload does not fix keeps its default."""

from benchmarks import reward
from benchmarks.records import Record
from benchmarks.workloads import GROUP_SIZE, KL_COEF, LEARNING_RATE
from forge_rl.config import Config


def recipe(task: Record) -> Config:
    rollout = {name: task[name] for name in ("engine", "prompts_per_step", "max_new_tokens")}
    return Config.model_validate(
        {name: task[name] for name in ("compile", "model", "device", "steps")}
        | {
            "output_dir": f"{task['folder']}/run",
            "data": {"path": task["prompts"], "shuffle": False},
            "rewards": [{"function": f"{reward.__file__}:hashed"}],
            "rollout": rollout | {"group_size": GROUP_SIZE},
            "algorithm": {"kl_coef": KL_COEF},
            "trainer": {
                "precision": task["precision"],
                "lr": LEARNING_RATE,
                "row_tokens": task.get("row_tokens", "auto"),
            },
        }
    )
