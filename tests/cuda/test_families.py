"""Qwen3.5 and Gemma 4 at their published widths, with one block of each kind."""

import pytest

from tests.cuda import jobs
from tests.cuda.simulation import insert, ledger
from tests.cuda.test_trainer import step
from tests.published import gemma4_31b, gemma4_e2b, qwen3_5_small

SHORT = "rollout.max_new_tokens=512", "trainer.row_tokens=1280", "data.max_prompt_tokens=128"


@pytest.mark.parametrize(
    ("recipe", "model", "overrides"),
    [
        ("qwen3_5_0_8b", qwen3_5_small(2, every=2), ["algorithm.kl_coef=0"]),
        (
            "gemma4_e2b_lora",
            gemma4_e2b(4, every=2, shared=2),
            ["trainer.activation_checkpointing=true", "algorithm.kl_coef=0"],
        ),
        pytest.param("qwen3_8b", gemma4_31b(2, every=2), [], marks=pytest.mark.costly),
    ],
    ids=["Qwen3.5-0.8B", "Gemma 4 E2B", "Gemma 4 31B"],
)
def test_it_steps_within_its_plan(recipe, model, overrides, tmp_path):
    insert("H100")
    blueprint = jobs.blueprint(tmp_path, recipe, *SHORT, *overrides, model=model)
    trainer, _, compiler = jobs.build(blueprint)
    step(trainer, blueprint, compiler)
    planned = next(iter(blueprint.plan.footprints.values()))
    planned = planned.total() - planned["runtime"]
    print(f"counted {ledger.peak_bytes / 2**30:.2f} GiB; the plan is {planned / ledger.peak_bytes - 1:+.1%}")
    assert ledger.peak_bytes <= planned
    assert ledger.count("attention backward") > 0
