"""The one place where a recipe becomes tasks, a generator and a trainer, and where these are wired together.

    with Session(resolve(config)) as session:
        session.start()
        session.publish(version=0)
        groups = session.rollouts.collect(step=1)
        session.sleep_generator()
        session.trainer.forward(rollout_data(groups))

Nothing that uses a session knows where its models run. tests/test_session.py has a whole loop over one.
"""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import permutations

import torch

from forge_rl.algorithms.estimator import Estimator
from forge_rl.algorithms.loss import Loss
from forge_rl.blueprint import Blueprint
from forge_rl.chat.renderers import Renderers
from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.engines.engine import Sampling
from forge_rl.engines.generator import Generator
from forge_rl.envs.tool_loop import ToolLoop
from forge_rl.errors import SetupError, in_task
from forge_rl.models.image_processor import ImageProcessor
from forge_rl.models.structure import TowerUse
from forge_rl.models.weights import Weights
from forge_rl.placement import InProcess, Placement
from forge_rl.recipe import ResolvedRecipe
from forge_rl.records import InFlight, Metrics, Prompt
from forge_rl.rewards.scorer import RewardSet
from forge_rl.rollout.evaluation import Evaluator, Measure, SampledSets
from forge_rl.rollout.prompts import load_prompts
from forge_rl.rollout.sampler import Sampler
from forge_rl.rollout.schedule import Rollouts
from forge_rl.rollout.task import Task, build_env
from forge_rl.runs.agreement import check_reload, trial_samples
from forge_rl.runs.unseen import seen_rows
from forge_rl.sandbox.means import require as require_sandbox
from forge_rl.sandbox.means import using_sandbox
from forge_rl.system.extras import require_extra
from forge_rl.system.hardware import select_device
from forge_rl.system.signals import children_survive_hangup
from forge_rl.system.timers import Timers
from forge_rl.training.algorithm import estimator_for, loss_for
from forge_rl.training.metrics import loss_metrics, teacher_kl
from forge_rl.training.trainer import Trainer
from forge_rl.workers.event_loop import EventLoopThread

log = logging.getLogger(__name__)


def check_machine(config: Config) -> None:
    """Refuse a machine that lacks the recipe's extras, its sandbox or its kind of device."""
    if config.trainer.precision == "fp8":
        require_extra("fp8", "torchao", key="trainer.precision", otherwise="bf16")
    if config.trainer.lora is not None:
        require_extra("lora", "peft", key="trainer.lora", otherwise="null")
    if config.trainer.has_nf4_base:
        require_extra("nf4", "torchao", key="trainer.lora.base", otherwise="null")
    if config.trainer.has_nf4_base and config.cluster is not None and torch.__version__ < "2.13":
        cause = f"FSDP in PyTorch {torch.__version__} cannot be relied on to shard an NF4 base"
        raise SetupError(f"{cause}. Install 2.13 or later, or set this to null.", "trainer.lora.base")
    if config.cluster is not None:
        require_extra("ray", "ray", key="cluster", otherwise="null")
    _check_sandbox(config)
    if config.cluster is None or config.cluster.address is None:
        select_device(config.device)


def _check_sandbox(config: Config) -> None:
    with using_sandbox(config.sandbox):
        for name, task in config.by_task().items():
            with in_task(name):
                for index, reward in enumerate(task.rewards):
                    if reward.builtin == "code":
                        require_sandbox(f"rewards.{index}.builtin")
                if task.episodes is not None and "python" in task.episodes.tools:
                    require_sandbox("episodes.tools")


def _restore_import_path(path: list[str]) -> None:
    sys.path[:] = path


class Session(ExitStack):
    """A recipe's components, which all end with the `with` block.

    `start` has three stages. `train` calls them one by one, with its own checks in between.
    """

    # From `prepare` on:
    placement: Placement
    estimators: dict[str, Estimator]  # by task
    loss: Loss
    # From `load_models` on:
    dtype: torch.dtype  # in which the policy computes
    trainer: Trainer
    generator: Generator | None  # None if the recipe samples nothing
    # From `connect` on:
    rollouts: Rollouts  # SFT and DPO have `examples` instead
    evaluator: Evaluator

    def __init__(
        self, recipe: ResolvedRecipe, longest_prompt: int | None = None, refuses_dropped_rows: bool = True
    ) -> None:
        """`longest_prompt` is for a caller that brings prompts of its own. The models then need no task.

        Without `refuses_dropped_rows`, data that loses too many rows is loaded all the same, to be shown.
        """
        super().__init__()
        self.recipe = recipe
        self.model = recipe.model
        self.compiler = Compiler(recipe.config.compile)
        self.timers = Timers()
        self._longest_prompt = longest_prompt
        self._refuses_dropped_rows = refuses_dropped_rows
        self._generator_is_awake = False
        rollout = recipe.config.rollout
        self._reload_is_unchecked = rollout.is_quantised and rollout.max_logprob_gap is not None
        self.callback(_restore_import_path, list(sys.path))  # a user's file adds its folder

    @cached_property
    def loop(self) -> EventLoopThread:
        """The event loop on which rollouts, rewards and the calls of users' code run."""
        return self.enter_context(EventLoopThread())

    @cached_property
    def renderers(self) -> Renderers:
        """Those of the first task. All tasks have the same tokenizer, template and stop tokens."""
        return self._renderers_for(next(iter(self.recipe.config.by_task().values())))

    def _renderers_for(self, config: Config, tokenizer: object = None) -> Renderers:
        recipe = self.recipe
        teachers = recipe.teachers.values()
        return Renderers(
            config, recipe.model, recipe.began, tokenizer, teachers, recipe.row_rules.reads_images
        )

    @cached_property
    def tasks(self) -> list[Task]:
        """The data, rewards and environments, all checked. No model's weights are loaded for them."""
        self.enter_context(using_sandbox(self.recipe.config.sandbox))
        tasks: list[Task] = []
        for name, config in self.recipe.config.by_task().items():
            if name:
                log.info(
                    f"Task {name}: {config.batch_size} of a step's {self.recipe.config.batch_size} prompts"
                )
            with in_task(name):
                renderers = self._renderers_for(config, self.renderers.tokenizer) if tasks else self.renderers
                tasks.append(self._task(name, config, renderers))
        for task, other in permutations(tasks, 2):
            with in_task(task.name):
                task.examples.withhold(other.examples)
        has_images = any(task.has_images for task in tasks)
        for task in () if has_images else tasks:
            episodes = task.config.episodes
            task.renderers.images.forbid(is_meant=episodes is not None and episodes.images is False)
        if self.recipe.config.asks_for_images and not has_images:
            cause = (
                "No row or episode has an image"
                if self.renderers.takes_images
                else "The model takes no images"
            )
            key = "processor_kwargs" if self.recipe.config.processor_kwargs else "episodes.images"
            raise SetupError(f"{cause}, so this would have no effect. Remove it.", key)
        return tasks

    @cached_property
    def images(self) -> ImageProcessor | None:
        """The model's processor, or None for a run of text alone, which loads no tower."""
        if self._longest_prompt:
            return self.renderers.images.processor if self.recipe.config.asks_for_images else None
        return self.renderers.images.processor if any(task.has_images for task in self.tasks) else None

    def _task(self, name: str, config: Config, renderers: Renderers) -> Task:
        recipe = self.recipe
        rules = recipe.row_rules
        if renderers.stop_ids != self.renderers.stop_ids:
            cause = "Its chat templates end a turn with other tokens than the first task's"
            raise SetupError(f"{cause}. Give all sets the same `chat_template`.", "data")
        rewards = self.enter_context(RewardSet(config.rewards, self.loop, config.origin.objects.functions))
        turn_ends = renderers.check_stop_ids()
        env = build_env(config, renderers, self.loop, self)
        if isinstance(env, ToolLoop) and rules.refuses_doubtful_rows:
            env.refuse_unused_reward()
        seen = seen_rows(recipe.trained_by, config, renderers, env.tools)
        examples = load_prompts(
            config,
            renderers,
            rewards.needs_answer,
            env.tools,
            rules,
            rewards.check_gold,
            seen,
            self._refuses_dropped_rows,
        )
        env.make_room(examples.longest)
        return Task(name, config, examples, renderers, env, rewards, turn_ends)

    @cached_property
    def config(self) -> Config:
        """The recipe as it was written, with the number of steps that `data.epochs` comes to."""
        config = self.recipe.config
        if config.data.epochs is None or self._longest_prompt:
            return config
        steps = max(task.examples.steps_for(config.data.epochs) for task in self.tasks)
        return config.model_copy(update={"steps": steps})

    @cached_property
    def sampling(self) -> Sampling:
        """The settings and the stop tokens with which every completion is sampled."""
        config = self.config
        # In these runs, timing decides which requests meet in an engine.
        batch_invariant = bool(config.episodes or config.tasks or config.cluster)
        largest = {"max_new_tokens": config.new_tokens, "group_size": config.largest_group}
        rollout = config.rollout.model_copy(update=largest if config.tasks else {})
        return Sampling.of(rollout, self.renderers.tokenizer, self.renderers.stop_ids, batch_invariant)

    @cached_property
    def blueprint(self) -> Blueprint:
        """The dtype, the engine and the plan of memory, for these devices and these prompts."""
        return self._blueprint(self.placement, training=True)

    def start(self) -> None:
        self.prepare()
        self.load_models()
        self.connect(in_flight={})

    def prepare(self) -> None:
        """Reserve the devices, and load the algorithm. A cluster's actors then start while the data loads."""
        config = self.recipe.config
        check_machine(config)
        if config.cluster is None:
            self.placement = InProcess(config, self.compiler, self)
        else:
            from forge_rl.cluster.build import Cluster  # Ray is an extra

            with children_survive_hangup():
                self.placement = Cluster(config, self.compiler, self)
        self.estimators = {name: estimator_for(task) for name, task in config.by_task().items()}
        self.loss = loss_for(config)

    def load_models(self) -> None:
        """Build the trainer, the generator and any reward models, and warm them up."""
        self.blueprint.announce(training=True)
        blueprint = self.blueprint.with_tokens(self.renderers)
        self.placement.build(blueprint, self.sampling if self.config.generates else None)
        blueprint.replay.announce(self.placement.replays_routes)
        self.dtype = self.blueprint.dtype
        self.trainer = self.placement.trainer
        self.generator = self.placement.generator

    def connect(self, in_flight: InFlight) -> None:
        """Connect the models to the tasks. `in_flight` comes from a checkpoint."""
        config = self.config
        self.trainer.set_chat_format(self.tasks[0].renderers.own_template, self.tasks[0].turn_ends)
        reward_models = self.placement.reward_models
        measures: list[Measure] = []
        if self.generator is not None:
            sampler = self.sampler_for(self.generator)
            sets = SampledSets(config, sampler, reward_models)
            measures.append(partial(self._of_samples, sets))
        if config.is_offline:
            measures.append(self._loss)
        else:
            records = self.placement.replays_routes
            self.rollouts = Rollouts(
                config, self.tasks, sampler, reward_models, self.timers, in_flight, records
            )
        self.evaluator = Evaluator(config.eval, self.tasks, measures, config.steps, config.task_weights)

    def start_without_trainer(self, weights: Callable[[torch.dtype, TowerUse], Weights]) -> SampledSets:
        """Load a generator alone, in this process, with the given weights. Return what samples and scores."""
        _check_sandbox(self.config)
        blueprint = self._blueprint(InProcess(self.config, self.compiler, self), training=False)
        blueprint.announce(training=False)
        self.compiler.preflight(blueprint.device)
        generator = blueprint.generator(self.sampling, self.compiler, self)
        reward_models = blueprint.scoring_models(self.compiler)
        generator.load_weights(weights(blueprint.dtype, blueprint.model.tower), version=0)
        return SampledSets(self.config, self.sampler_for(generator), reward_models)

    def sampler_for(self, generator: Generator) -> Sampler:
        return self.enter_context(Sampler(generator, self.sampling, self.config.seed, self.loop))

    def examples(self, step: int) -> Sequence[Prompt]:
        """Return the rows that a step of SFT or DPO trains on."""
        (task,) = self.tasks
        return task.examples.batch(step)

    def sleep_generator(self) -> None:
        """Have a generator that shares the trainer's GPU give up its memory, until the next `publish`."""
        if self.generator is not None and self._generator_is_awake:
            self.generator.sleep()
            self._generator_is_awake = False

    def publish(self, version: int) -> None:
        """Have the generator sample with the trainer's weights, which have had `version` steps."""
        self.placement.version = version  # first: a replica that is restarted in the wait gets these weights
        if not self.config.is_offline:
            self.rollouts.wait_for_generator()  # it may still be sampling later batches with the old weights
        is_needed = not self.config.is_offline or self.evaluator.is_due(version)  # SFT and DPO only evaluate
        if self.generator is not None and is_needed and self._reload_is_unchecked:
            self._check_reload(self.generator)
        with self.timers.phase("sync"):
            if self.generator is not None and is_needed:
                self.placement.send_weights()
                self._generator_is_awake = True

    def in_flight(self, step: int) -> InFlight:
        """Return what a checkpoint after `step` must hold of later steps."""
        return {} if self.config.is_offline else self.rollouts.in_flight(step)

    def worker_stats(self) -> Metrics:
        return self.placement.worker_stats()

    def tracing(self) -> AbstractContextManager[dict[str, bytes]]:
        return self.placement.tracing()

    def _check_reload(self, generator: Generator) -> None:
        """Send the weights on trial, and hold a few samples to the trainer's log-probs."""
        self.placement.send_weights()
        prompt = self.renderers.tokenizer.encode("Once upon a time,")
        samples = trial_samples(self.config, generator, prompt, self.blueprint.plan.sequence_tokens)
        generator.sleep()  # the trainer may need its memory
        check_reload(self.config, self.trainer, samples)
        self._reload_is_unchecked = False

    def _blueprint(self, placement: Placement, training: bool) -> Blueprint:
        # The longest sequence is what counts, and its prompt and its reply come from one task.
        longest_prompt = self._longest_prompt or (
            max(task.longest_prompt + task.config.new_tokens for task in self.tasks) - self.config.new_tokens
        )
        recipe = replace(self.recipe, config=self.config)
        return Blueprint.of(
            recipe, longest_prompt, placement.engine, placement.hardware(), training, self.images
        )

    def _loss(self, task: Task, name: str, step: int) -> Metrics:
        return loss_metrics(self.trainer, self.loss, task.examples.eval_sets[name])

    def _of_samples(self, sets: SampledSets, task: Task, name: str, step: int) -> Mapping[str, float | None]:
        """Score samples or, without rewards, estimate the trained distribution's KL from the teacher."""
        if task.config.rewards:
            return sets.rewards(task, name, step)
        groups = sets.groups(task, name, step, must_score=False, temperature=self.config.rollout.temperature)
        return teacher_kl(self.trainer, groups, str(self.loss.of_task(task.name).reference))
