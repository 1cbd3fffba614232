"""Choosing the engine."""

import logging

import torch
from transformers import PreTrainedModel

from forge_rl.compilation import CompileScope
from forge_rl.config import Config
from forge_rl.engines.engine import Engine, Sampling
from forge_rl.engines.torch_engine import TorchEngine
from forge_rl.engines.transformers_engine import GenerateEngine
from forge_rl.errors import SetupError
from forge_rl.models.architecture import Architecture
from forge_rl.models.routing import Routing
from forge_rl.models.structure import decoder_of
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.system.extras import install_command, is_installed, require_extra

log = logging.getLogger(__name__)


def engine_for(config: Config, device: torch.device) -> str:
    """Return `vllm`, `torch`, or `none` for a recipe that samples nothing."""
    if not config.generates:
        return "none"
    if config.rollout.engine == "vllm":
        require_extra("vllm", "vllm", key="rollout.engine", otherwise="torch")
    if config.rollout.engine != "auto":
        return config.rollout.engine
    reason = "there is no GPU in use"
    shares_nf4_base = config.trainer.has_nf4_base and config.cluster is None
    if shares_nf4_base:
        reason = "vLLM would hold the NF4 base in 16 bits"
    elif device.type == "cuda":
        if is_installed("vllm"):
            return "vllm"
        reason = f"vLLM is not installed ({install_command('vllm')})"
    if config.rollout.precision == "fp8":
        raise SetupError(
            f"FP8 needs vLLM, but rollout.engine is auto, and {reason}. Set this to auto, or "
            "rollout.engine=vllm.",
            key="rollout.precision",
        )
    if config.rollout.vllm:
        raise SetupError(
            f"These arguments would go unused: rollout.engine is auto, and {reason}. Remove them, or set "
            "rollout.engine=vllm.",
            key="rollout.vllm",
        )
    if device.type == "cuda":
        level = logging.INFO if shares_nf4_base else logging.WARNING
        log.log(level, f"Generating with the torch engine, because {reason}.")
    return "torch"


def embedded_engine(
    model: PreTrainedModel,
    architecture: Architecture,
    sampling: Sampling,
    plan: MemoryPlan,
    scope: CompileScope,
    recorded: Routing | None = None,
) -> Engine:
    """Build the torch engine, or `GenerateEngine` for a model that the probe has found unfit for it.

    With `recorded`, it can tell the routes of its tokens.
    """
    if architecture.shares_rows:
        return TorchEngine(model, sampling, plan, scope, architecture.tower, recorded)
    decoder_of(model).set_attn_implementation(architecture.attention)
    return GenerateEngine(model, sampling, plan, scope, recorded)
