"""Building a recipe's components, cheapest checks first, and running the loop on them."""

import logging
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.data import load_prompts
from forge_rl.errors import SetupError
from forge_rl.evaluation import evaluate
from forge_rl.loop import run_loop
from forge_rl.models import hardware, loading
from forge_rl.models.architecture import choose_attention
from forge_rl.models.memory import ModelSize, plan_memory
from forge_rl.models.weights import export_weights, sharing_weights
from forge_rl.monitor import Monitor
from forge_rl.records import Metrics
from forge_rl.rewards.scorer import Scorer
from forge_rl.rollout.build import choose_engine, embedded_engine, sampling_for
from forge_rl.rollout.engine import Engine
from forge_rl.rollout.generator import Generator
from forge_rl.rollout.vllm_engine import VllmEngine
from forge_rl.runs import Run, console_logging
from forge_rl.runs.checkpoints import Checkpoints
from forge_rl.training.trainer import Trainer

log = logging.getLogger(__name__)


class RunResult(NamedTuple):
    folder: Path
    metrics: Metrics  # of the last step


def train(config: Config) -> RunResult:
    try:
        with console_logging(), loading.without_progress_bars(), ExitStack() as cleanup:
            return _train(config, cleanup)
    except SetupError as error:
        if error.key is None:
            raise
        where = ": ".join(filter(None, [config.origin.locate(error.key), error.key]))
        raise SetupError(f"{where}: {error}", error.key) from error


def _train(config: Config, cleanup: ExitStack) -> RunResult:
    for note in config.origin.notes:
        log.info(note)
    device = hardware.select_device(config.device)
    engine = choose_engine(config.rollout, device)
    run = cleanup.enter_context(Run(config))
    scorer = cleanup.enter_context(Scorer(config.rewards))
    model_config = loading.load_model_config(config.model)
    tokenizer = loading.load_tokenizer(config.model)
    prompts = load_prompts(config, tokenizer, scorer.needs_answer)
    compiler = Compiler(config.compile)
    generator, trainer = build_models(
        config, model_config, tokenizer, prompts.longest, engine, device, compiler, cleanup
    )

    def save_model(folder: Path) -> None:
        trainer.save_model(folder)
        tokenizer.save_pretrained(folder)

    checkpoints = Checkpoints(config.checkpoint, run.folder, save_model, trainer.optimizer.save)
    evaluation = partial(evaluate, config.eval, prompts.eval_sets, generator, scorer)
    monitor = Monitor(config, run, checkpoints, evaluation, compiler, device)
    run.start(compiler.report())
    with compiler.explain_failures():
        run_loop(config, prompts, generator, scorer, trainer, monitor)
    return RunResult(run.folder, run.last_metrics)


def build_models(
    config: Config,
    model_config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    longest_prompt: int,
    engine_name: str,
    device: torch.device,
    compiler: Compiler,
    cleanup: ExitStack,
) -> tuple[Generator, Trainer]:
    _check_context(model_config, longest_prompt, config.rollout.max_new_tokens)
    dtype, capacity = (
        hardware.compute_dtype(config.trainer.precision, device),
        hardware.capacity_bytes(device),
    )
    size = ModelSize.of(model_config)
    plan = plan_memory(
        config, size, longest_prompt, engine=engine_name, device=device, dtype=dtype, capacity=capacity
    )
    sampling = sampling_for(
        config.rollout, tokenizer, loading.end_token_ids(config.model, model_config, tokenizer)
    )
    log.info(
        f"{config.model}: {size.parameters / 1e6:,.0f}M parameters on {device}, "
        f"{str(dtype).removeprefix('torch.')}, rows of {plan.row_tokens} tokens"
        + ", activation checkpointing"
        * plan.activation_checkpointing
    )
    compiler.preflight(device)

    log.info("loading and warming up")
    engine: Engine | None = None
    role = compiler.role("generator")
    if engine_name == "vllm":
        # First, while the GPU is empty. It is asleep before the trainer takes any memory.
        skeleton = loading.skeleton(model_config)
        engine = VllmEngine(
            config.model,
            skeleton,
            sampling,
            config.rollout.vllm,
            plan=plan,
            device=device,
            dtype=dtype,
            role=role,
        )
        cleanup.enter_context(closing(engine))
    model = loading.load_model(config.model, device)
    architecture = choose_attention(model)
    unwrapped = sharing_weights(model)
    trainer = Trainer(
        model,
        architecture,
        config.trainer,
        config.algorithm,
        plan=plan,
        dtype=dtype,
        temperature=config.rollout.temperature,
        steps=config.steps,
        compiler=compiler,
    )
    engine = engine or embedded_engine(unwrapped, architecture, sampling, plan, role)
    return Generator(engine, sampling, set(export_weights(unwrapped)), config.seed), trainer


def _check_context(model_config: PreTrainedConfig, longest_prompt: int, max_new_tokens: int) -> None:
    context = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    if context is not None and 0 < context < longest_prompt + max_new_tokens:
        raise SetupError(
            f"The longest prompt ({longest_prompt} tokens) and {max_new_tokens} new tokens exceed the "
            f"model's context of {context}. Lower this or data.max_prompt_tokens.",
            key="rollout.max_new_tokens",
        )
