"""The torch engine records routes inside its CUDA graph."""

import transformers

from forge_rl.compilation import Compiler
from forge_rl.engines.engine import Sampling
from forge_rl.engines.torch_engine import TorchEngine
from forge_rl.models.routing import Routing
from forge_rl.models.weights import frozen_copy
from forge_rl.weights.loading import allocate
from tests import tiny
from tests.cuda import jobs
from tests.cuda.simulation import insert, ledger
from tests.cuda.test_engine import EXPERTS, SMALL, TORCH


def test_routes_cost_one_download_as_their_requests_end_and_none_for_other_requests(tmp_path):
    insert("H100")
    config = transformers.AutoConfig.for_model("qwen3_moe", **SMALL | EXPERTS)
    blueprint = jobs.blueprint(tmp_path, "qwen3_0_6b", TORCH, model=config)
    model = frozen_copy(jobs.skeleton(blueprint.model), blueprint.dtype)
    allocate(model, jobs.CUDA)
    compiler = Compiler(True)
    sampling = Sampling(32, 1.0, frozenset(), (), str)
    engine = TorchEngine(model, sampling, blueprint.plan, compiler.scope("generator"), None, Routing(1, 2, 8))
    asleep = ledger.live_bytes
    requests = tiny.requests([1] * 5, 3, 32)
    bursts = {"download in engines/torch_engine.py:<genexpr>": 4}

    ledger.restart()
    tiny.generate(engine, requests)
    assert dict(ledger.waits) == bursts
    ledger.restart()
    outputs = tiny.generate(engine, [request._replace(routes_from=1) for request in requests])
    assert dict(ledger.waits) == bursts | {"download in engines/torch_engine.py:_read_routes": 1}
    assert [(len(each.prompt_routes), len(each.routes)) for each in outputs] == [(4 * 2, 32 * 2)] * 3
    assert (compiler.report()["generator"]["cuda_graphs"], compiler.new_graphs()) == (1, 0)
    engine.sleep()
    assert ledger.live_bytes == asleep
