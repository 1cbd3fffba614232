"""Checks the routes of vLLM's model runner for GPUs, whose kernels Triton's interpreter runs on a CPU."""

import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

if __name__ == "__main__":
    os.environ.update(VLLM_USE_V2_MODEL_RUNNER="1", TRITON_INTERPRET="1")
    from triton.backends import backends

    with mock.patch.dict(backends, cpu=SimpleNamespace(driver=None)):  # or vLLM would switch Triton off
        import vllm.triton_utils  # noqa: F401

    from tests import families, tiny
    from tests.engines.test_routes import check, mixed_requests

    folder = sys.argv[1]
    arguments = {"max_num_seqs": 4, "block_size": 32, "max_num_batched_tokens": 64}
    with ExitStack() as cleanup:
        rollout = {"engine": "vllm", "vllm": arguments}
        generator, trainer, _ = tiny.build(folder, longest_prompt=100, cleanup=cleanup, rollout=rollout)
        assert generator._engine._llm.llm_engine.vllm_config.aux_output_config.enable_return_routed_experts
        requests = mixed_requests(start=70, limit=4)[:6]
        check(generator._engine, families.plain("glm4_5", folder), requests)
        tiny.perturb(trainer)
        generator.load_weights(trainer.weights(), version=1)
        check(generator._engine, tiny.plain_with_weights(folder, trainer), requests[:2])
