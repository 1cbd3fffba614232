"""Each GPU path, run briefly on a random model. They also run on a CPU, as far as they go.

A fault in CUDA spoils its process, so each has its own: this module, with the arguments NAME DEVICE FOLDER.
"""

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from forge_rl.commands.doctor import links
from forge_rl.commands.doctor.random_model import save_random_model
from forge_rl.compilation import Compiler
from forge_rl.components import Models
from forge_rl.config import Config
from forge_rl.errors import RunError, SetupError
from forge_rl.launch.blueprint import Blueprint
from forge_rl.launch.local import build_here
from forge_rl.models.attention import Scoring, masked_attention
from forge_rl.records import Prompt, TokenArrays, TrainingGroup
from forge_rl.rollout.sampler import Batch, Sampler
from forge_rl.system.hardware import Hardware
from forge_rl.training.attention import RowAttention
from forge_rl.training.packing import Tree, pack, visibility

_ROW_TOKENS, _PROMPT_TOKENS = 512, 40
# bf16 has 8 bits, so rounding alone gives a relative error near 0.005. A wrong mask gives one near 1.
_ATTENTION_TOLERANCE = 0.03
_GAP_TOLERANCE = {"auto": 0.05, "fp8": 0.2}  # of the sampler's log-probs from the trainer's


def attention(device: torch.device, _folder: Path) -> str:
    """The kernel on a packed row, with a window and Qwen3's size of head, against dense attention in fp32."""
    torch.manual_seed(0)
    branches = {i: TokenArrays.sampled_by(0, [0] * n, [0.0] * n) for i, n in enumerate((150, 70))}
    (row,) = pack([Tree((0,) * 140, branches), Tree((0,) * 9, branches | {0: branches[1]})], _ROW_TOKENS)
    assert row is not None
    row, scoring, offsets = (
        row.to(device),
        Scoring(128**-0.5, None, 200),
        torch.arange(_ROW_TOKENS, device=device),
    )
    dtype = Hardware.of(device).compute_dtype("auto")
    inputs = [torch.randn(1, _ROW_TOKENS, heads, 128, device=device, dtype=dtype) for heads in (4, 2, 2)]
    query, key, value = (each.requires_grad_().transpose(1, 2) for each in inputs)
    attend = RowAttention([scoring.window], Compiler(False).scope("attention"), device).for_row(row)
    found = attend(torch.nn.Identity(), query, key, value, scoring).float()
    mask = visibility(row.positions, row.ends, scoring.window)(None, None, offsets[:, None], offsets)
    dense = masked_attention(query.float(), key.float(), value.float(), mask, scoring)
    direction = torch.randn_like(dense)
    ours, expected = ((output, *torch.autograd.grad(output, inputs, direction)) for output in (found, dense))
    errors = [(a - b).float().norm() / b.float().norm() for a, b in zip(ours, expected, strict=True)]
    error = torch.stack(errors).max().item()
    if not error < _ATTENTION_TOLERANCE:
        raise RunError(f"The output or a gradient is off dense attention's by {error:.1%}.")
    return f"the output and the gradients are within {error:.2%} of dense attention's"


def cuda_graph(device: torch.device, folder: Path) -> str:
    with ExitStack() as cleanup:
        models, sampler = _build(device, folder, cleanup, "torch", "auto")
        graphs = models.compile_report["generator"]["cuda_graphs"]
        if device.type == "cuda" and not graphs:
            raise RunError(f"No graph was captured: {models.compile_report['generator']['no_cuda_graph']}.")
        return f"the compiled decode step {_follows_an_update(models, sampler, 'auto')}"


def fp8(device: torch.device, folder: Path) -> str:
    with ExitStack() as cleanup:
        return f"the sampler {_follows_an_update(*_build(device, folder, cleanup, 'torch', 'fp8'), 'fp8')}"


def vllm(device: torch.device, folder: Path) -> str:
    with ExitStack() as cleanup:
        models, sampler = _build(device, folder, cleanup, "vllm", "auto")
        found = _follows_an_update(models, sampler, "auto")
        if device.type != "cuda":
            return f"it {found}"
        free = torch.cuda.mem_get_info()[0]
        models.weight_sync.sleep()
        if torch.cuda.mem_get_info()[0] <= free:
            raise RunError("vLLM gave back no memory when it went to sleep.")
        return f"it sleeps, wakes and {found}"


def _build(
    device: torch.device, folder: Path, cleanup: ExitStack, engine: str, precision: str
) -> tuple[Models, Sampler]:
    recipe: dict[str, Any] = {
        "compile": device.type == "cuda" or precision == "fp8",
        "model": save_random_model(folder / "model"),
        "device": device.type,
        "data": {"task": "arithmetic"},
        "rewards": [{"builtin": "math"}],
        "rollout": {"engine": engine, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 24},
        # So large a learning rate makes one update plain to see.
        "trainer": {"precision": precision, "lr": 0.05, "row_tokens": _ROW_TOKENS},
    }
    config = Config.model_validate(recipe)
    blueprint = Blueprint.of(config, _PROMPT_TOKENS, engine, Hardware.of(device))
    models = build_here(blueprint, Compiler(config.compile), cleanup)
    assert models.generator is not None
    return models, cleanup.enter_context(Sampler(models.generator, blueprint.sampling(), config.seed))


def _follows_an_update(models: Models, sampler: Sampler, precision: str) -> str:
    """A sampler that kept its old weights, in a graph or in a cache, would disagree with the trainer."""
    rng, gaps = random.Random(0), []
    prompts = {n: Prompt(tuple(rng.choices(range(256), k=n)), "") for n in (5, _PROMPT_TOKENS)}
    for step in (1, 2):
        models.weight_sync.publish(step - 1)
        groups = sampler.sample(Batch(f"step {step}", prompts, 4, 1.0))
        models.weight_sync.sleep()
        batch = [TrainingGroup.unscored(g, (rng.gauss(0, 1) for _ in g.completions)) for g in groups]
        gaps.append(models.trainer.step(batch, step)["rollout/logprob_gap"])
    models.weight_sync.publish(2)
    if not all(gap < _GAP_TOLERANCE[precision] for gap in gaps):
        raise RunError(
            f"The sampler's log-probs are off the trainer's by {gaps[0]:.3f} before an update, and by "
            f"{gaps[1]:.3f} after it."
        )
    return f"follows an update: its log-probs are within {max(gaps):.3f} of the trainer's"


TRIALS: dict[str, Callable[[torch.device, Path], str]] = {
    "attention": attention,
    "CUDA graph": cuda_graph,
    "FP8": fp8,
    "vLLM": vllm,
    "shared GPU": links.shared_gpu,
    "NCCL": links.nccl,
    "weight link": links.weight_link,
}

if __name__ == "__main__":
    name, kind, folder = sys.argv[1:]
    try:
        Path(folder, "passed").write_text(TRIALS[name](torch.device(kind), Path(folder)))
    except (SetupError, RunError) as error:
        Path(folder, "failed").write_text(str(error))
