"""Router replay with vLLM, which keeps routes beside its prefix cache and returns them as a request ends."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from forge_rl.engines.engine import Output
from forge_rl.errors import RunError
from forge_rl.models.experts import expert_layers
from forge_rl.models.structure import blocks_of
from forge_rl.records import SampleRequest

_CPU_WORKER = "forge_rl.engines.vllm_cpu_worker.RecordingWorker"


def why_vllm_cannot_record(skeleton: PreTrainedModel, settings: Mapping[str, Any]) -> str | None:
    """Return why vLLM would give no routes for this model, with the `settings` of `rollout.vllm`."""
    blocks = expert_blocks(skeleton)
    if len(set(blocks)) < len(blocks):
        return "vLLM records one choice of experts a block, and this model makes several"
    speculation = settings.get("speculative_config") or {}
    obstacles = {
        "enable_prefix_caching": settings.get("enable_prefix_caching") is False,
        "speculative_config.enable_adaptive_verification": speculation.get("enable_adaptive_verification"),
        "decode_context_parallel_size": settings.get("decode_context_parallel_size", 1) != 1,
        "prefill_context_parallel_size": settings.get("prefill_context_parallel_size", 1) != 1,
    }
    names = [name for name, is_set in obstacles.items() if is_set]
    return f"vLLM records no routes with this rollout.vllm.{names[0]}" if names else None


def expert_blocks(skeleton: PreTrainedModel) -> list[int]:
    """Return the number of each expert layer's block. vLLM's routes have a row for dense blocks too."""
    numbers = {module: n for n, block in enumerate(blocks_of(skeleton)) for module in block.modules()}
    return [numbers[experts] for experts in expert_layers(skeleton)]


def recording_arguments(device_type: str) -> dict[str, Any]:
    """Return the arguments with which vLLM records routes."""
    from vllm.triton_utils import HAS_TRITON

    if device_type == "cpu" and not HAS_TRITON:
        # The second keeps its graphs apart from those that do not record, in vLLM's compile cache.
        return {"worker_cls": _CPU_WORKER, "additional_config": {"records_routes": True}}
    return {"enable_return_routed_experts": True}


def connect_scheduler(llm: Any) -> None:
    """Give the scheduler its half of what `RecordingWorker` does, unless vLLM has."""
    from vllm.distributed.aux_output_connector.connector import AuxOutputSchedulerConnector

    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    scheduler.aux_output_connector = scheduler.aux_output_connector or AuxOutputSchedulerConnector()


def first_position(request: SampleRequest) -> int:
    """Return the first position whose route vLLM is to return. It cannot be told to return none."""
    return (request.routes_from or len(request.prompt)) - 1


def add_routes(output: Output, request: SampleRequest, routes: Any, blocks: list[int]) -> None:
    """Give a finished output the routes [positions, blocks, k] that vLLM has returned for its request."""
    count = len(request.prompt) + len(output.token_ids) - 1 - first_position(request)
    found = 0 if routes is None else len(routes)
    if found < count:  # there may be more, for tokens after a stop text
        raise RunError(
            f"vLLM returned the experts of {found} tokens, where {count} were asked for. Set "
            "rollout.engine=torch, or start a run with rollout.router_replay=false."
        )
    output.set_routes(routes[:count, blocks])
