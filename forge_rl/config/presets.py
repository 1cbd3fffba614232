"""The algorithms by name. Each is the keys of `algorithm` in which its paper differs from GRPO."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    # Shao et al., 2024, "DeepSeekMath"
    "grpo": {},
    # Liu et al., 2025, "Understanding R1-Zero-Like Training"
    "dr_grpo": {"scale": "none", "aggregation": "constant"},
    # Yu et al., 2025, "DAPO"
    "dapo": {"clip_high": 0.28, "aggregation": "token", "dynamic_rounds": 4, "overlong_fraction": 0.2},
    # Zheng et al., 2025, "Group Sequence Policy Optimization"
    "gspo": {"ratio": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    # MiniMax, 2025, "MiniMax-M1". It has no lower bound, and leaves the upper one to be tuned.
    "cispo": {"clip": "weight", "clip_low": 1.0, "clip_high": 4.0, "aggregation": "token"},
    # Ahmadian et al., 2024, "Back to Basics"
    "rloo": {
        "baseline": "leave_one_out",
        "scale": "none",
        "aggregation": "sum",
        "kl_estimator": "k1",
        "kl_in": "reward",
    },
    # Hu et al., 2025, "REINFORCE++"
    "reinforce_pp": {"baseline": "none", "scale": "whiten", "kl_estimator": "k1", "kl_in": "returns"},
    # Agarwal et al., 2024, "On-Policy Distillation of Language Models"
    "distill": {"aggregation": "token"},
    # These two are no policy gradients, and take none of the keys.
    "sft": {},
    "dpo": {},
}
