"""All of a recipe that is checked before a model loads: its rewards, tools, environment and prompts."""

from collections.abc import Mapping
from contextlib import ExitStack
from datetime import datetime

from forge_rl.components import Generator, ScoringModel
from forge_rl.config import Config
from forge_rl.data import load_prompts
from forge_rl.models import loading
from forge_rl.rewards.scorer import Scorer
from forge_rl.rollout.episodes.generator import Episodes


class Task:
    def __init__(
        self, config: Config, cleanup: ExitStack, now: datetime | None = None, format_1: bool = False
    ) -> None:
        """`now` is a chat template's date. With `format_1`, rows are chosen as that run format did."""
        now = now or datetime.now()
        self.scorer = cleanup.enter_context(Scorer(config.rewards, config.steps))
        loading.load_model_config(config.model)  # whose refusals are clearer than the tokenizer's
        tokenizer = loading.load_tokenizer(config.model)
        self._episodes = cleanup.enter_context(Episodes(config, tokenizer, now))
        self.prompts = load_prompts(
            config, tokenizer, self.scorer.needs_answer, self._episodes.tools, now, format_1
        )
        epochs = config.data.epochs
        self.steps = config.steps if epochs is None else self.prompts.steps_for(epochs)
        self.scorer._steps = self.steps  # it is built before the data, to say whether rows need an answer

    def attach(self, generator: Generator, reward_models: Mapping[str, ScoringModel]) -> Generator:
        """Takes the models once they are built. Returns the generator to use, which may play episodes."""
        self.scorer.models = reward_models
        return self._episodes.around(generator)
