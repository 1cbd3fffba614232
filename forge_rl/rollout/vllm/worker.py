"""Methods that vLLM mixes into its worker. They run where the model is."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from forge_rl.models.loading import ModelName, load_model_config, skeleton
from forge_rl.models.weights import Weights
from forge_rl.weights.names import Names
from forge_rl.weights.transfer import Incoming


class WorkerExtension:
    def load_policy(self: Any, weights: Weights) -> list[str]:
        """Reload in place, so that captured graphs stay valid. Returns the tensors that got no weights."""
        from vllm.config import set_current_vllm_config

        if not hasattr(self, "policy_names"):
            name = ModelName(self.model_config.model, self.model_config.revision)
            self.policy_names = Names(name, skeleton(load_model_config(name)))
        with set_current_vllm_config(self.vllm_config), _unloaded_weights() as unloaded:
            self.reload_weights(weights_iterator=self.policy_names.as_published(weights.items()))
            if self.device.type == "cpu":
                _repack(self.get_model())
        return unloaded

    def receive_policy(self: Any, incoming: dict[str, Any]) -> list[str]:
        unloaded: list[str] = self.load_policy(Incoming(**incoming | {"receiver": self.rank}))
        return unloaded

    def observe_compilation(self: Any) -> dict[str, Any]:
        """The front end's copy of the settings misses what the worker turned off."""
        from vllm.compilation.counter import compilation_counter as counter

        config = self.vllm_config.compilation_config
        # A cache hit compiles nothing, so loaded artifacts count too.
        built = (
            counter.num_inductor_compiles
            + counter.num_compiled_artifacts_loaded
            + counter.num_aot_compiles
            + counter.num_aot_artifacts_loaded
        )
        # The counters are the process's, so they may hold the work of an earlier engine.
        return {
            "kernels": bool(config.mode) and config.backend != "eager" and built > 0,
            "cuda_graphs": counter.num_cudagraph_captured if config.cudagraph_mode.name != "NONE" else 0,
        }


def _repack(model: Any) -> None:
    """CPU kernels read packed weights. A reload leaves a tied head packed as it was, and experts unpacked."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if isinstance(module, ParallelLMHead):
            module.quant_method.process_weights_after_loading(module)
        elif kernel := getattr(method, "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(module)


@contextmanager
def _unloaded_weights() -> Iterator[list[str]]:
    """vLLM only warns of weights that a reload left as they were. The warning's argument is their names."""
    logger = logging.getLogger("vllm.model_executor.model_loader.reload.inplace")
    level, names = logger.level, list[str]()

    def note(record: Any) -> bool:
        if "were not loaded" in str(record.msg):
            names.extend(record.args[0])
        return True

    logger.setLevel(logging.WARNING)
    logger.addFilter(note)
    try:
        yield names
    finally:
        logger.removeFilter(note)
        logger.setLevel(level)
