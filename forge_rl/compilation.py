"""The `compile` flag: checking that it can work, applying it, and counting what really ran compiled."""

import logging
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any, Generic, TypeVar, cast

import torch
import torch._inductor.config
from torch import nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from forge_rl.errors import RunError, SetupError

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

BACKEND = "inductor"
_COMPILE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)
MAX_GRAPHS = 96  # of one function: each kind of block needs one, for each mode and each length of a row
_CONTRACTION = "cpp.enable_floating_point_contract_flag"
# By default the compiler keeps some results that are cheap to compute again, such as a norm's output. Without
# these three rules of thumb it keeps the results of matrix products and attention, and little else.
_RECOMPUTE_CHEAP_OPERATIONS = {
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "ban_recompute_materialized_backward": False,
}
# Fused, residual + layer + adapter is rounded once. The first two are 16-bit numbers, whose sum often lies
# midway between two others, so an adapter's result, however small, would move it by half a spacing.
# That happens wherever the compiler takes the `addmm` of models/adapted_linear.py apart.
_ROUND_AS_EAGER = {"emulate_precision_casts": True}


@dataclass(eq=False)
class _Part:
    """A torch.compile back end that counts the graphs it builds and the times they run."""

    name: str
    backend: str
    pieces: int = 1  # the modules that share it
    follows_flag: bool = True
    has_adapters: bool = False
    graphs: int = 0
    runs: int = 0

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in inputs)
        with (
            torch._functorch.config.patch(_RECOMPUTE_CHEAP_OPERATIONS if on_gpu else {}),
            torch._inductor.config.patch(_ROUND_AS_EAGER if self.has_adapters else {}),
        ):
            compiled: Callable[..., Any] = torch._dynamo.lookup_backend(self.backend)(graph, inputs)
        self.graphs += 1

        def run(*args: Any) -> Any:
            self.runs += 1
            return compiled(*args)

        return run

    def options(self) -> dict[str, Any]:
        # With fullgraph, a graph break and the recompile limit raise; without it they fall back to eager.
        return {"backend": self, "fullgraph": True, "dynamic": False}


class CudaGraph(Generic[T]):
    """A recorded step. Its tensors must not move until `release`."""

    def __init__(self, step: Callable[[], T]) -> None:
        self._step = step
        self._recording: tuple[torch.cuda.CUDAGraph, T] | None = self._record()

    def __call__(self) -> T:
        """Replay the step, which overwrites the results of the last replay."""
        self._recording = self._recording or self._record()
        graph, outputs = self._recording
        graph.replay()
        return outputs

    def release(self) -> None:
        """Free the graph and its memory. The next call records it again, which compiles nothing."""
        self._recording = None

    def _record(self) -> tuple[torch.cuda.CUDAGraph, T]:
        graph = torch.cuda.CUDAGraph()
        # Other threads may be using the GPU, as when a checkpoint is being written.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            return graph, self._step()


class CompileScope:
    """One consumer of the flag, such as the trainer. With the flag off, most methods do nothing."""

    def __init__(self, name: str, enabled: bool, backend: str) -> None:
        self._name = name
        self._enabled = enabled
        self._backend = backend
        self._parts: list[_Part] = []
        self._warm_graphs = 0
        self._warmup_seconds = 0.0
        self._engine: dict[str, Any] = {}

    def modules(self, modules: list[nn.Module], name: str, has_adapters: bool = False) -> None:
        """Compile modules in place, so that no parameter is renamed. Those that are alike share a graph."""
        if not (self._enabled and modules):
            return
        part = _Part(f"{len(modules)} {name}", self._backend, pieces=len(modules), has_adapters=has_adapters)
        self._parts.append(part)
        forward = self._own_copy(_forward)
        for module in modules:
            module.__dict__["eager_forward"] = module.forward
            module.forward = MethodType(forward, module)
            module.compile(**part.options())

    def function(self, function: F, name: str, has_adapters: bool = False) -> F:
        """Compile a function, if the flag is on."""
        part = _Part(name, self._backend, has_adapters=has_adapters)
        return self._compile(function, part) if self._enabled else function

    def kernel(self, function: F, name: str) -> F:
        """Compile a function that is of no use eager, under either value of the flag."""
        return self._compile(function, _Part(name, self._backend, follows_flag=False))

    def inner_kernel(self, function: F, name: str) -> F:
        """Like `kernel`, for a function inside `modules`. With the flag on, their graphs take it in."""
        return function if self._enabled else self.kernel(function, name)

    def capture(self, step: Callable[[], T], device: torch.device) -> Callable[[], T]:
        """On a GPU, return `step` as a `CudaGraph`, if the model allows that, and otherwise as it is."""
        if not (self._enabled and device.type == "cuda"):
            return step
        try:
            reason = _why_it_waits(step)
            if reason:
                self.without_cuda_graph(reason, device)
                return step
            graph = CudaGraph(step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise self._refusal(f"its decode step cannot be a CUDA graph: {_cause_of(error)}") from error
        self._engine["cuda_graphs"] += 1
        return graph

    def without_cuda_graph(self, reason: str, device: torch.device) -> None:
        """Record, and warn, that the engine has no CUDA graph where the flag promises one."""
        if self._enabled and device.type == "cuda":
            self._engine["no_cuda_graph"] = reason
            log.warning(
                "The torch engine is compiled, but has no CUDA graph for this model, so it is slower: "
                f"{reason}. rollout.engine=vllm may have one."
            )

    @contextmanager
    def fused_multiply_add(self, allowed: bool) -> Iterator[None]:
        """Let the CPU kernels that the block builds multiply and add in one instruction, rounding once."""
        with torch._inductor.config.patch({_CONTRACTION: "fast"} if allowed else {}):
            yield

    def name_engine(self, engine: str) -> None:
        self._engine = {"engine": engine, "cuda_graphs": 0}

    def vllm_arguments(self) -> dict[str, Any]:
        return {"enforce_eager": not self._enabled}

    def observe_vllm(self, kernels: bool, cuda_graphs: int, device: torch.device) -> None:
        """Record what vLLM's worker read back about itself. vLLM only logs its downgrades."""
        parts = ["model"] if kernels else []
        if cuda_graphs:
            parts.append("CUDA graphs")
        self._engine |= {"compiled": bool(parts), "cuda_graphs": cuda_graphs, "parts": parts}
        if self._enabled and device.type == "cuda" and not cuda_graphs:
            raise self._refusal("vLLM captured no CUDA graph (VLLM_LOGGING_LEVEL=INFO shows why)")
        if self._enabled and not parts:
            raise self._refusal("vLLM did not compile the model (VLLM_LOGGING_LEVEL=INFO shows why)")

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        """Build all graphs: the block runs every part in every mode. Refuse a part that then ran eager."""
        start = time.perf_counter()
        try:
            with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS), warnings.catch_warnings():
                # transformers' experts look up torch's version through such a cache.
                warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
                yield
        except _COMPILE_ERRORS as error:
            raise self._refusal(_cause_of(error)) from error
        except RuntimeError as error:
            if "found no compiled frames" not in str(error):  # which is refused below, with its remedy
                raise
        self._warmup_seconds += time.perf_counter() - start
        self._warm_graphs = self._graphs
        for part in self._parts:
            if part.runs < part.pieces:
                raise self._refusal(
                    f"{part.name} ran eager. Is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?"
                )

    @contextmanager
    def warm_up_on(self, owner: "CompileScope") -> Iterator[None]:
        """Warm up `owner`'s modules in another mode, and count the new graphs as this scope's."""
        before = [replace(part) for part in owner._parts]
        with self.warm_up():
            yield
            self._parts = [
                replace(now, graphs=now.graphs - then.graphs, runs=now.runs - then.runs)
                for now, then in zip(owner._parts, before, strict=True)
                if now.runs > then.runs
            ]
        for now, then in zip(owner._parts, before, strict=True):
            now.graphs = then.graphs

    @property
    def late_graphs(self) -> int:
        return self._graphs - self._warm_graphs

    def report(self) -> dict[str, Any]:
        """Return this consumer's entry in compile.json."""
        ran = sorted((part for part in self._parts if part.runs), key=lambda part: -part.pieces)
        return {
            "compiled": any(part.follows_flag for part in ran),
            "warmup_seconds": round(self._warmup_seconds, 2),
            "graphs": self._graphs,
            "parts": [part.name for part in ran],
        } | self._engine

    @property
    def _graphs(self) -> int:
        return sum(part.graphs for part in self._parts)

    def _compile(self, function: F, part: _Part) -> F:
        self._parts.append(part)
        return cast(F, torch.compile(self._own_copy(function), **part.options()))

    def _own_copy(self, function: Callable[..., Any]) -> FunctionType:
        """Copy a function's code. Dynamo limits graphs per code object, so this scope gets its own budget."""
        code = function.__code__.replace(co_name=f"{self._name}_{function.__name__}")
        return FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)

    def _refusal(self, cause: str) -> SetupError:
        if self._enabled:
            remedy = "Mend that, or run with compile=false."
        else:
            remedy = "A GPU needs its attention kernel compiled even with compile=false: mend that first."
        return SetupError(f"Compilation failed ({self._name}): {cause}\n{remedy}", key="compile")


class Compiler:
    """The flag for one process. Each consumer gets a `CompileScope` from it, and not the value."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._backend = BACKEND  # which thus travels with it to a cluster's workers
        self._scopes: dict[str, CompileScope] = {}
        self._graphs_seen = 0

    def scope(self, name: str) -> CompileScope:
        self._scopes[name] = CompileScope(name, self._enabled, self._backend)
        return self._scopes[name]

    def preflight(self, device: torch.device) -> None:
        """Compile one small kernel, so that a missing compiler fails before any model loads."""
        scope = CompileScope("preflight", self._enabled, self._backend)
        # On a GPU the attention kernel is compiled under either value of the flag.
        compile_ = scope.kernel if device.type == "cuda" else scope.function
        with scope.warm_up():
            compile_(lambda x: x.sin() + 1, "a test kernel")(torch.ones(64, device=device))

    def report(self) -> dict[str, dict[str, Any]]:
        return {name: scope.report() for name, scope in self._scopes.items()}

    def new_graphs(self) -> int:
        """Return the number of graphs compiled outside warm-up since the last call."""
        before = self._graphs_seen
        self._graphs_seen = sum(scope.late_graphs for scope in self._scopes.values())
        return self._graphs_seen - before

    @contextmanager
    def explain_failures(self) -> Iterator[None]:
        """Turn a compiler's error after warm-up into a `RunError`."""
        try:
            yield
        except _COMPILE_ERRORS as error:
            raise RunError(
                f"Compilation failed during the run: {_cause_of(error)}\nRun with compile=false."
            ) from error


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.eager_forward(*args, **kwargs)


def _cause_of(error: Exception) -> str:
    """Return the first lines of a compiler's message; the rest is advice for torch's developers."""
    if isinstance(error, FailOnRecompileLimitHit):
        return "one function reached the limit on graphs (TORCH_LOGS=recompiles shows why)."
    if "in _grouped_mm_fallback_backward" in str(error):
        return "a mixture of experts needs transformers 5.23 or later to compile in fp32."
    return " ".join(line.strip() for line in str(error).strip().split("\n\n")[0].splitlines()[:3])


def _why_it_waits(step: Callable[[], object]) -> str | None:
    """Rehearse `step`, and return why the host waits for the GPU in it, if it does.

    Such a step cannot be recorded, and a failed capture would upset the stream and the allocator.
    """
    # Lazy initialisation and autotuning cannot be recorded either, so they happen first, on a side stream.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        if any("_grouped_mm" in (frame.line or "") for frame in frames):
            return "on this GPU, its experts send their token counts to the host"
        in_model = [frame for frame in frames if "transformers" in frame.filename]
        return f"the host waits for the GPU in {(in_model or frames)[-1].name}"
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return None
