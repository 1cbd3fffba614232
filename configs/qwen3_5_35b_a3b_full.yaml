# yaml-language-server: $schema=../recipe.schema.json
# Qwen3.5-35B-A3B on GSM8K, training every weight. Hardware: 16 GPUs of 80 GB, on two nodes.
# All GPUs sample, and then all train, each with 16 of a layer's 256 experts.
# `forge-rl submit` starts it on Slurm. For Kubernetes or a Ray cluster of your own, see docs/scaling.md.
compile: true
defaults: [qwen3_8b]
model: Qwen/Qwen3.5-35B-A3B

rollout:
  prompts_per_step: 64
  max_staleness: 0

cluster:
  address: auto
  colocate: true
  trainer: {shards: 16, expert_parallel: 16}
  generator: {replicas: 4, tensor_parallel: 4}
