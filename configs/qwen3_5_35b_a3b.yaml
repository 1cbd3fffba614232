# yaml-language-server: $schema=../recipe.schema.json
# Qwen3.5-35B-A3B on GSM8K, with LoRA on its experts too. Hardware: 8 GPUs of 80 GB, on one node.
# `qwen3_5_35b_a3b_full` trains every weight.
compile: true
defaults: [qwen3_8b]
model: Qwen/Qwen3.5-35B-A3B

trainer:
  lr: 1e-5
  # A token passes 8 experts, whose adapters together have the rank of any other layer's.
  lora: {rank: 32, alpha: 64, expert_rank: 4}

cluster:
  trainer: {shards: 4, expert_parallel: 2}
  generator: {replicas: 2, tensor_parallel: 2}
