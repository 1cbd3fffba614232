# yaml-language-server: $schema=../recipe.schema.json
# RLOO on GSM8K: REINFORCE with the other completions as its baseline, and KL in the reward.
# Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

algorithm: {name: rloo, kl_coef: 0.001}
rollout: {prompts_per_step: 32, group_size: 4}
