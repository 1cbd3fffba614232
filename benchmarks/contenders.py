"""Who runs the workloads, and with which settings."""

from benchmarks.records import Record

FORGE: dict[str, Record] = {
    "torch": {"engine": "torch", "compile": True},
    "torch-eager": {"engine": "torch", "compile": False},
    "vllm": {"engine": "vllm", "compile": True},
    "vllm-eager": {"engine": "vllm", "compile": False},
}

_VLLM = {"use_vllm": True, "vllm_mode": "colocate"}

# Arguments of TRL's GRPOConfig, over those in workers/trl_steps.py. A micro-batch of None is the whole step.
TRL: dict[str, Record] = {
    "trl": {},
    "trl-fp32": {"model_init_kwargs": {"dtype": "float32"}},
    "trl-no-autocast": {"bf16": False},
    "trl-micro-2": {"per_device_train_batch_size": 2},
    "trl-micro-4": {"per_device_train_batch_size": 4},
    "trl-micro-all": {"per_device_train_batch_size": None},
    "trl-checkpointing": {"activation_checkpointing": True},
    "trl-compile": {"torch_compile": True},
    "trl-static-cache": {"cache_implementation": "static"},
    "trl-continuous": {"use_transformers_continuous_batching": True},
    "trl-vllm": _VLLM,
    "trl-vllm-micro-all": _VLLM | {"per_device_train_batch_size": None},
}


# Arguments of TRL's SFTConfig and DPOConfig, over those in workers/trl_examples.py.
TRL_OFFLINE: dict[str, dict[str, Record]] = {
    "sft": {
        "trl, micro-batches of 4": {"micro": 4},
        "trl, packing": {"micro": 1, "packing": True, "max_length": 512},
        "trl, micro-batches of 1": {"micro": 1},
    },
    "dpo": {"trl, micro-batches of 1": {"micro": 1}},  # on a CPU, larger ones only add padding
}


def default_engine(device: str) -> str:
    """What `rollout.engine: auto` chooses. It is also the name of that engine's compiled contender."""
    return "vllm" if device == "cuda" else "torch"


def default_contenders(workload: str, device: str, precision: str) -> list[str]:
    trl = ["trl", "trl-vllm", "trl-vllm-micro-all"] if device == "cuda" else ["trl"]
    if workload == "gsm8k" and precision != "fp32":
        trl.append("trl-fp32")
    return [*FORGE, *trl]
