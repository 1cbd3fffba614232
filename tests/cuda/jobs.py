"""The product's own trainer and engine on the simulated card. Only the reading of weights is left out."""

import random
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

from forge_rl import load_config
from forge_rl.blueprint import Blueprint
from forge_rl.chat.matcher import GrammarCompiler
from forge_rl.compilation import Compiler
from forge_rl.engines.build import embedded_engine
from forge_rl.engines.engine import Sampling
from forge_rl.models import loading, lora
from forge_rl.models.architecture import Architecture
from forge_rl.models.attention import IMPLEMENTATION
from forge_rl.models.experts import expert_count, expert_layers
from forge_rl.models.image_processor import ImageProcessor
from forge_rl.models.recurrence import accept_recurrence
from forge_rl.models.routing import Routing
from forge_rl.models.structure import decoder_of
from forge_rl.models.tower import Tower
from forge_rl.models.weights import cast_frozen, frozen_copy, sharing_weights
from forge_rl.recipe import resolve
from forge_rl.records import Prompt
from forge_rl.sizing.row_length import prompt_limit
from forge_rl.sizing.size import layers_of
from forge_rl.system.hardware import Hardware
from forge_rl.training import token_exchange
from forge_rl.training.layout import Layout
from forge_rl.training.mesh import MeshLayout
from forge_rl.training.roles import Teacher
from forge_rl.weights.loading import allocate
from tests import tiny
from tests.cuda.simulation import ledger
from tests.published import MODELS

CUDA = torch.device("cuda")
PROMPT_TOKENS = 128


def blueprint(folder, recipe, *overrides, layers=None, model=None):
    """Of a bundled recipe, for the inserted card. With `layers`, the model has only that many."""
    model = model or MODELS[load_config(recipe).model]
    if layers:
        model = type(model)(**model.to_dict() | {"num_hidden_layers": layers, "layer_types": None})
    model.save_pretrained(folder)
    config = load_config(recipe, [f"model='{folder}'", *overrides])
    engine = "none" if not config.generates else "torch" if config.rollout.engine == "torch" else "vllm"
    recipe = resolve(config)
    images = ImageProcessor(recipe.model, config.processor_kwargs) if config.asks_for_images else None
    return Blueprint.of(recipe, prompt_limit(config, unset=1024), engine, Hardware.of(CUDA), images=images)


def skeleton(pretrained):
    model = loading.skeleton(pretrained.config, pretrained.tower)
    decoder_of(model).set_attn_implementation(IMPLEMENTATION)
    accept_recurrence(model)
    return model


def architecture_of(model, images=None):
    """What the probe would find, if tensors had values."""
    layers = layers_of(model)
    windows = {layer.attention.window for layer in layers if layer.attention}
    tower = images and Tower(images, images.token_id, axes=3, both_ways=frozenset(), deep_keywords=None)
    found = Architecture(IMPLEMENTATION, tuple(windows), any(layer.recurrence for layer in layers), tower)
    experts = expert_layers(model)
    if not experts:
        return found
    k = max(layer.experts for layer in layers)
    routing = Routing(len(experts), k, expert_count(experts[0]), shows_logits=True, can_replay=True)
    return replace(found, routing=routing)


def engine_on(model, blueprint, compiler):
    sampling = Sampling(32, blueprint.config.rollout.top_p, frozenset(), (), str)
    sampling = replace(sampling, grammars=GrammarCompiler(tiny.tokenizer(), [tiny.EOS]))
    architecture = architecture_of(model)
    recorded = blueprint.replay.routing(architecture)
    scope = compiler.scope("generator")
    return embedded_engine(model, architecture, sampling, blueprint.plan, scope, recorded)


def engine_alone(blueprint):
    """As a generator replica has it."""
    model, compiler = (
        frozen_copy(skeleton(blueprint.model), blueprint.dtype),
        Compiler(blueprint.config.compile),
    )
    allocate(model, CUDA)
    return engine_on(model, blueprint, compiler), compiler


def route(blueprint, load=1):
    """Stand in for the router of split experts, which gives rank 0 `load` times its even share of a full row.

    A token goes to as many ranks as it has experts, which is the most that any router can send.
    """
    layout = blueprint.config.cluster.trainer
    tokens = blueprint.plan.row_tokens // layout.context_parallel
    pairs = tokens * blueprint.size.experts.k // layout.expert_parallel
    sent, received = ([[min(tokens, n), n]] * layout.expert_parallel for n in (pairs, load * pairs))

    def on_host(_):
        ledger.wait("counts")
        return [sent, received]

    token_exchange._on_host = on_host  # the process is this test's own


def build(blueprint):
    """The trainer, which on a cluster is rank 0; the torch engine, if it shares the card; their compiler."""
    config, compiler, model = blueprint.config, Compiler(blueprint.config.compile), skeleton(blueprint.model)
    compiler.preflight(CUDA)
    teacher = None
    if blueprint.teachers:
        larger = skeleton(blueprint.teachers["teacher"])
        teacher = Teacher(
            frozen_copy(larger, blueprint.dtype), architecture_of(larger), allocate, ends=(1, 2)
        )
    cast_frozen(model, blueprint.dtype)
    if config.trainer.lora:
        lora.add_adapters(model, config.trainer.lora, blueprint.dtype, blueprint.token_rows)

    def trainer_on(layout):
        with patch.object(Blueprint, "_teacher", lambda *_: teacher):
            return blueprint.trainer(model, architecture_of(model, blueprint.images), layout, compiler)

    if config.cluster:
        if config.cluster.trainer.expert_parallel > 1:
            route(blueprint)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=config.cluster.trainer.workers)
        layout = MeshLayout(config.cluster, SimpleNamespace(fill=allocate), CUDA, blueprint.dtype)
        return trainer_on(layout), None, compiler
    allocate(model, CUDA)
    unwrapped = sharing_weights(model)
    trainer = trainer_on(Layout(CUDA, blueprint.dtype))
    engine = engine_on(unwrapped, blueprint, compiler) if blueprint.engine == "torch" else None
    return trainer, engine, compiler


def full_rows(blueprint, count):
    """Groups of cut-off completions that give each rank that many rows."""
    config, rng = blueprint.config, random.Random(0)
    room = blueprint.plan.row_tokens - PROMPT_TOKENS
    length = room // 2 if config.is_offline else config.rollout.max_new_tokens
    completion, size = tiny.completion([1] * length), room // length
    ranks = config.cluster.trainer.replicas * config.cluster.trainer.shards if config.cluster else 1
    prompts = [Prompt((n,) * PROMPT_TOKENS, "") for n in range(count * ranks)]
    return [tiny.group(p, (completion,) * size, [rng.gauss(0, 1) for _ in range(size)]) for p in prompts]
