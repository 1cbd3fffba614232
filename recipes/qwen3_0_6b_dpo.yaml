# yaml-language-server: $schema=../recipe.schema.json
# DPO of Qwen3-0.6B on UltraFeedback's pairs. Hardware: 1 GPU of 24 GB.
compile: true
model: Qwen/Qwen3-0.6B
device: cuda

algorithm: {name: dpo, beta: 0.1}

data:
  path: trl-lib/ultrafeedback_binarized
  max_tokens: 2048
  epochs: 1

trainer: {lr: 1e-6, batch_size: 32, warmup_steps: 50, schedule: cosine}

eval:
  every: 200
  sets: {test: {split: test}}
