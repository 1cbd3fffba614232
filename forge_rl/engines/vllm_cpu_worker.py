"""A vLLM worker that records routes on a CPU without Triton. Only vLLM imports this module.

There vLLM falls back to its older model runner, which lacks the calls that feed its store of routes.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.layers.fused_moe import routed_experts_capturer as capturing
from vllm.v1.worker.cpu_worker import CPUWorker

from forge_rl.engines.vllm_worker import WorkerExtension


# vLLM would take the extension for a clash, once an earlier engine has mixed it into `CPUWorker`.
class RecordingWorker(CPUWorker, WorkerExtension):  # type: ignore[misc]
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Capture from the start: the model is compiled before the store's size is known."""
        super().load_model(*args, **kwargs)
        tokens = self.scheduler_config.max_num_batched_tokens
        self._capturer = capturing.RoutedExpertsCapturer(tokens, self.vllm_config)
        capturing.bind_routed_experts_capturer(self.get_model(), self._capturer)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        self._routes = get_aux_output_connector(self.get_model(), self.vllm_config, kv_cache_config)
        self._routes._capturer = self._capturer
        capturing.bind_routed_experts_capturer(self.get_model(), self._capturer)

    def execute_model(self, scheduler_output: Any) -> Any:
        self._routes.begin_step(scheduler_output.aux_output_connector_metadata)
        self._drafts = scheduler_output.scheduled_spec_decode_tokens
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        batch = self.model_runner.input_batch
        rows = SimpleNamespace(
            req_ids=batch.req_ids,
            query_start_loc_np=self.model_runner.query_start_loc.np.copy(),
            num_computed_tokens_np=batch.num_computed_tokens_cpu[: batch.num_reqs].copy(),
        )
        pending = self._routes.prepare_output(rows)
        output = super().sample_tokens(grammar_output)
        if pending is not None:  # it is None on all but the first rank
            sampled = np.array([len(each) for each in output.sampled_token_ids])
            drafted = np.array([len(self._drafts.get(key, ())) for key in output.req_ids])
            pending.enqueue_cpu_copy(sampled, np.where(sampled > 0, drafted + 1 - sampled, 0))
            output.aux_output_connector_output = pending.process_output()
        return output

    def shutdown(self) -> None:
        if hasattr(self, "_routes"):
            self._routes.close()
        super().shutdown()
