"""vLLM in this process: in-place weight updates, and sleep so that one GPU can train too."""

import gc
import logging
import os
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from forge_rl.compilation import CompileScope
from forge_rl.config import RolloutConfig
from forge_rl.engines import vllm_routes
from forge_rl.engines.engine import Output, Sampling
from forge_rl.engines.vllm_arguments import llm_arguments
from forge_rl.engines.vllm_images import VllmImages
from forge_rl.errors import RunError, SetupError
from forge_rl.models.image_processor import ImageProcessor
from forge_rl.models.loading import Pretrained
from forge_rl.models.weights import Weights
from forge_rl.records import SampleRequest
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.system.env_vars import env_vars
from forge_rl.system.limits import VLLM_FOLDER_BYTES, socket_folder
from forge_rl.system.seeds import seed_of
from forge_rl.weights.transfer import Incoming

# vLLM reads these as it is imported. They yield to a value that the user has set.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# A replica on a cluster receives its weights over the network, so it cannot be confined like this.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_never_freed: list[object] = []  # engines that could not wake up, and whose freeing would end the process


class VllmEngine:
    """vLLM's `LLM`, started with random weights. The policy's first weights also arrive by `load_weights`."""

    def __init__(
        self,
        model: Pretrained,
        sampling: Sampling,
        rollout: RolloutConfig,
        *,
        plan: MemoryPlan,
        device: torch.device,
        dtype: torch.dtype,
        scope: CompileScope,
        images: ImageProcessor | None = None,
        replica_devices: int = 0,
        colocated: bool = True,
        records_routes: bool = False,
    ) -> None:
        """Start vLLM. A cluster's replica splits the model over `replica_devices`; `colocated`, it sleeps."""
        self._sampling = sampling
        self._cache_bytes = plan.kv_cache_bytes
        self._sleeps = device.type == "cuda" and colocated
        self._asleep: list[str] = []  # the parts whose memory is given back
        self._outputs: dict[int, Output] = {}  # of the unfinished requests
        self._requests: dict[int, SampleRequest] = {}  # likewise
        self._expert_blocks = vllm_routes.expert_blocks(model.skeleton) if records_routes else []
        self._progress: dict[int, Output] = {}
        self._new_prompts: set[bytes] = set()  # of the requests that were added since the last step
        scope.name_engine("vllm")
        parallel = {
            "tensor_parallel_size": max(replica_devices, 1),
            # Inside a Ray actor, vLLM would otherwise ask Ray for the devices a second time.
            "distributed_executor_backend": "mp" if replica_devices > 1 else "uni",
        }
        # As it starts, vLLM warns of each fast kernel that it lacks. Later warnings come at every step.
        own_level = os.environ.get("VLLM_LOGGING_LEVEL")
        level = {"VLLM_LOGGING_LEVEL": own_level or "WARNING"}
        with ExitStack() as cleanup:
            settings = cleanup.enter_context(ExitStack())  # put back last, once vLLM is down
            with _undoing_variables_at(settings), scope.warm_up(), _keeping_torch_settings(), env_vars(level):
                _set_variables(replica_devices)
                arguments = llm_arguments(model, rollout, plan, device, dtype, images)
                arguments |= scope.vllm_arguments() | parallel | {"enable_sleep_mode": self._sleeps}
                self._is_hybrid = bool(arguments.get("prefix_match_unit"))
                if records_routes:
                    arguments |= vllm_routes.recording_arguments(device.type)
                self._llm = _start(arguments, rollout)
                cleanup.callback(self._shut_down)
                if records_routes:
                    vllm_routes.connect_scheduler(self._llm)
                for observed in self._llm.collective_rpc("observe_compilation"):
                    scope.observe_vllm(**observed, device=device)
                self._llm.collective_rpc("prepare_policy", args=(model.tower,))
                self._images = images and VllmImages(self._llm.renderer, images)
            if not own_level:
                logger = logging.getLogger("vllm")
                settings.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
                self._llm.collective_rpc("log_errors_only")  # its workers may be other processes
            self.sleep()
            self._cleanup = cleanup.pop_all()

    def add(self, key: int, request: SampleRequest) -> None:
        """Add one request. The prefix cache shares a group's prompt, as vLLM's `n` would count seeds up."""
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        self._requests[key] = request
        sampling = self._sampling.with_stops(request.stop)
        offset = request.already_sampled
        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=sampling.top_p,
            max_tokens=request.limit,
            # vLLM may start a seed's random numbers afresh, and a later slice must not repeat the first's.
            seed=seed_of(request.seed, offset) if offset else request.seed,
            stop_token_ids=sorted(sampling.end_token_ids),
            stop=list(sampling.stop),
            detokenize=bool(sampling.stop),
            logprobs=request.top_logprobs,
            flat_logprobs=True,
            routed_experts_prompt_start=vllm_routes.first_position(request),
            output_kind=RequestOutputKind.DELTA if request.streams else RequestOutputKind.FINAL_ONLY,
        )
        if self._images and request.images:
            prompt = self._images.prompt(request.prompt, request.images)
        else:
            prompt = tokens_input(request.prompt.tolist())
        engine = self._llm.llm_engine
        request_id = engine.add_request(str(key), prompt, parameters, priority=self._priority(request))
        output = self._outputs[key] = Output.of(request, self._sampling)
        if output.matcher is not None:
            from forge_rl.engines.vllm_grammar import constrain

            constrain(engine.engine_core.engine_core, request_id, output.matcher)

    def step(self) -> dict[int, Output]:
        ended = {}
        self._new_prompts.clear()
        self._progress = {}
        for report in self._llm.llm_engine.step():
            key = int(report.request_id)
            completion = report.outputs[0]
            _extend(self._outputs[key], completion)
            if report.finished:
                ended[key] = self._outputs.pop(key)
                request = self._requests.pop(key)
                if isinstance(completion.stop_reason, str):
                    drafted = self._llm.llm_engine.vllm_config.num_speculative_tokens
                    _cut_at_stop(ended[key], self._sampling.with_stops(request.stop), drafted)
                if request.routes_from:
                    routes = completion.routed_experts
                    vllm_routes.add_routes(ended[key], request, routes, self._expert_blocks)
            else:
                self._progress[key] = self._outputs[key]
        return ended

    def progress(self) -> dict[int, Output]:
        return self._progress

    def lacking(self, changed: set[str]) -> set[str] | None:
        if self._asleep:
            return None
        by_worker = self._llm.collective_rpc("policy_lacking", args=(sorted(changed),))
        return None if None in by_worker else set().union(*by_worker)

    def load_weights(self, weights: Weights) -> None:
        self._wake("weights")
        if isinstance(weights, Incoming):
            # Its workers may be other processes, so each receives the stream itself.
            missing = self._llm.collective_rpc("receive_policy", args=(asdict(weights),))
        else:
            missing = self._llm.collective_rpc("load_policy", args=(weights,))
        names = sorted({name for of_worker in missing for name in of_worker})
        if names:
            raise RunError(
                f"vLLM found no weights for {len(names)} of its tensors, such as {names[0]}, so it would "
                "sample from another model than the one in training. Set rollout.engine=torch."
            )
        if not self._wake("kv_cache"):
            raise RunError("vLLM did not wake up fully. Set rollout.engine=torch.")
        if self._images:
            self._images.forget()
            # The reload has dropped the images' features, which the scheduler would still count on.
            self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RunError("vLLM kept prompts that were computed with old weights. Set rollout.engine=torch.")

    def sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=2)  # drops the weights too: new ones are coming anyway
            self._asleep = ["weights", "kv_cache"]

    def close(self) -> None:
        """Shut vLLM down, and put back the environment variables that it and we have set."""
        self._cleanup.close()

    def _priority(self, request: SampleRequest) -> int:
        """Put a hybrid's requests with a new prompt before those that repeat one.

        A recurrent state can be shared only from the next step on. vLLM admits no request past one that waits
        for it, so in their own order the groups would start one by one.
        """
        if not self._is_hybrid:
            return request.priority
        prompt = request.prompt.tobytes()
        repeats = prompt in self._new_prompts
        self._new_prompts.add(prompt)
        return 2 * request.priority + repeats

    def _shut_down(self) -> None:
        """Wake vLLM and shut it down. Asleep, it would free its memory twice, which ends the process."""
        gc.unfreeze()
        try:
            for part in list(self._asleep):
                self._wake(part)
        except (RunError, RuntimeError):
            _never_freed.append(self._llm)  # so that the error that ended the run is still shown
        else:
            self._llm.llm_engine.engine_core.shutdown()

    def _wake(self, part: str) -> bool:
        """Wake one part, and return whether all of the engine is awake."""
        if part not in self._asleep:
            return not self._asleep
        torch.cuda.empty_cache()  # vLLM has an allocator of its own, which cannot use what torch's has cached
        try:
            awake: bool = self._llm.wake_up(tags=[part])
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
            raise RunError(
                "The GPU is out of memory as vLLM takes back its weights and its KV cache of about "
                f"{self._cache_bytes:,} bytes. End other programs on this GPU, or set "
                f"rollout.vllm.kv_cache_memory_bytes={self._cache_bytes // 2}: the run resumes with that."
            ) from error
        self._asleep.remove(part)
        return awake


def _start(arguments: dict[str, Any], rollout: RolloutConfig) -> Any:
    import vllm

    try:
        return vllm.LLM(**arguments)
    except (ValueError, NotImplementedError) as error:
        keys = [f"rollout.{name}" for name in rollout.changed("vllm", "precision")]
        remedy = f"Change {' or '.join(keys) or 'rollout.vllm'}, or set rollout.engine=torch."
        key = keys[0] if keys else "rollout.engine"
        if "routed-experts" in str(error).lower():
            remedy = "It cannot record its experts here. Set this to false, or rollout.engine=torch."
            key = "rollout.router_replay"
        raise SetupError(f"vLLM cannot start: {error}\n{remedy}", key) from error


@contextmanager
def _undoing_variables_at(cleanup: ExitStack) -> Iterator[None]:
    """Have `cleanup` put back each environment variable that changes inside the block, and no other."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            cleanup.callback(os.environ.pop, name, None)
        cleanup.callback(os.environ.update, before.items() - os.environ.items())


def _set_variables(replica_devices: int) -> None:
    os.environ.update(_ENVIRONMENT | ({} if replica_devices else _LOOPBACK) | dict(os.environ))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # its engine then runs in this process
    if replica_devices > 1:  # its workers are then processes, which it reaches by Unix sockets
        os.environ["VLLM_RPC_BASE_PATH"] = socket_folder("VLLM_RPC_BASE_PATH", VLLM_FOLDER_BYTES)
    # FlashInfer's kernels need the `ninja` that pip installed, also where the environment is not activated.
    folders = [*os.get_exec_path(), sysconfig.get_path("scripts")]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))


def _extend(output: Output, completion: Any) -> None:
    """Add what vLLM has sampled since it last reported on this request."""
    if completion.finish_reason not in (None, "stop", "length"):
        raise RunError(f"vLLM gave up on a completion ({completion.finish_reason}); see its log above.")
    output.stopped = completion.finish_reason == "stop"
    output.token_ids.extend(completion.token_ids)
    if not output.top_count:
        output.logprobs.extend(completion.logprobs.logprobs)
        return
    for token, candidates in zip(completion.token_ids, completion.logprobs, strict=True):
        output.logprobs.append(candidates[token].logprob)
        output.add_top((other, each.logprob) for other, each in candidates.items())


def _cut_at_stop(output: Output, sampling: Sampling, drafted: int) -> None:
    """Drop what follows a stop text. One step of speculative decoding can accept `drafted` tokens more."""
    length = len(output.token_ids)
    ends = (end for end in range(max(length - drafted, 1), length) if sampling.ends(output.token_ids[:end]))
    end = next(ends, length)
    for values in (output.token_ids, output.logprobs, output.top_logprobs):
        del values[end:]


def _keeping_torch_settings() -> ExitStack:
    """Put back the settings of torch that vLLM changes as it starts, which would hold for the trainer too."""
    undo = ExitStack()
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(setattr, torch, "set_num_threads", torch.set_num_threads)  # the CPU build replaces it
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    undo.callback(os.environ.update, TORCHINDUCTOR_CACHE_DIR=cache_dir())
    return undo
