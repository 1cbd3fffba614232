"""Users' tools and environment, in a worker. The other end is pool.py."""

import json
import math
import numbers
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError, validate_call

from forge_rl.config import EpisodesConfig
from forge_rl.errors import SetupError
from forge_rl.plugins.functions import brief, check_call, load
from forge_rl.plugins.process import CallError
from forge_rl.plugins.worker import call


class _GlobalGenerators:
    """One episode's state of `random` and `numpy.random`, as timing decides how episodes interleave."""

    def __init__(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        self.__exit__()

    def __enter__(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def __exit__(self, *_: object) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()


class Server:
    """A message is the name of a method, and its arguments."""

    def __init__(self, config: EpisodesConfig) -> None:
        self._config, self._schemas = config, list[dict[str, Any]]()
        self._tools: dict[str, Callable[..., Any]] = {}
        self._episodes: dict[int, tuple[Any, _GlobalGenerators]] = {}
        for spec in config.tools:
            self._add_tool(spec)
        if spec_ := config.environment:
            self._environment = load(spec_)
            check_call(spec_, self._environment, "Its constructor takes `episodes.args`.", **config.args)
            for name, arguments in ("reset", ("self", "row", "seed")), ("step", ("self", "message")):
                form = "An environment is a class with `reset(self, row, seed)` and `step(self, message)`."
                if not callable(method := getattr(self._environment, name, None)):
                    raise SetupError(f"{spec_} has no `{name}`. {form}")
                check_call(f"{spec_}.{name}", method, form, *arguments)

    def __call__(self, message: tuple[Any, ...]) -> Any:
        return getattr(self, message[0])(*message[1:])

    def schemas(self) -> list[dict[str, Any]]:
        return self._schemas

    def use_tool(self, name: str, arguments: Mapping[str, Any]) -> str:
        """The summary of a failure is for the model to read."""
        if name not in self._tools:
            raise CallError(f"does not exist. The tools are: {', '.join(self._tools)}")
        try:
            result = call(self._tools[name], **arguments)
        except CallError as error:
            cause = error.__cause__
            if not isinstance(cause, ValidationError):
                raise CallError(f"{error.summary}: {cause}", error.detail) from None
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in cause.errors())
            raise CallError(f"cannot take these arguments. {'; '.join(faults)}") from None
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

    def reset(self, episode: int, row: Mapping[str, Any], seed: int, own_seed: int) -> None:
        generators = _GlobalGenerators(own_seed)
        with generators:
            environment = call(self._environment, **self._config.args)
            self._episodes[episode] = environment, generators
            result = call(environment.reset, row, seed)
        if result is not None:
            raise CallError("returned something from `reset`; the prompt comes from the data", brief(result))

    def step(self, episode: int, message: str) -> tuple[str | None, float] | None:
        """None if this process does not know the episode."""
        if episode not in self._episodes:
            return None
        environment, generators = self._episodes[episode]
        with generators:
            result = call(environment.step, message)
        match result:
            case (str() | None as reply, numbers.Real() as reward) if math.isfinite(reward):
                return reply, float(reward)
        raise CallError("returned no pair of a reply (text or None) and a finite reward", brief(result))

    def forget(self, episode: int) -> None:
        self._episodes.pop(episode, None)

    def _add_tool(self, spec: str) -> None:
        from transformers.utils.chat_template_utils import get_json_schema

        function = load(spec)
        try:
            schema, checked = get_json_schema(function), validate_call(function)
        except Exception as error:  # transformers' and pydantic's share no base class
            raise SetupError(
                f"{spec} cannot be described to the model: {error}\nGive each argument a type, and the "
                "function a docstring with an `Args:` section."
            ) from None
        if (name := schema["function"]["name"]) in self._tools:
            raise SetupError(f"Two tools are called {name}. Rename one.")
        self._tools[name] = checked
        self._schemas.append(schema)
