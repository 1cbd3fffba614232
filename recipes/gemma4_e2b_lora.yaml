# yaml-language-server: $schema=../recipe.schema.json
# Gemma 4 E2B with LoRA on GSM8K. Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]
model: google/gemma-4-E2B-it

rollout:
  max_new_tokens: 1024

trainer:
  lr: 1e-5
  lora: {rank: 16, alpha: 32}
