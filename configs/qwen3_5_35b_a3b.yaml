# yaml-language-server: $schema=../recipe.schema.json
# Qwen3.5-35B-A3B with LoRA on GSM8K. Hardware: 8 GPUs of 80 GB, on one node.
# Training every weight would take the whole node, with no GPU left to sample.
compile: true
defaults: [qwen3_8b]
model: Qwen/Qwen3.5-35B-A3B

trainer:
  lr: 1e-5
  lora: {rank: 32, alpha: 64}

cluster:
  generator: {replicas: 2, tensor_parallel: 2}
