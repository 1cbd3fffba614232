# yaml-language-server: $schema=../recipe.schema.json
# Qwen3-8B on GSM8K, on-policy: all GPUs sample, and then all train. Hardware: 8 GPUs of 80 GB, on one node.
compile: true
defaults: [qwen3_8b]

rollout:
  max_staleness: 0

cluster:
  colocate: true
  trainer: {shards: 8}
  generator: {replicas: 8}
