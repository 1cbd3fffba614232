# yaml-language-server: $schema=../recipe.schema.json
# SFT of Qwen3-0.6B on GSM8K's solutions. Hardware: 1 GPU of 24 GB.
compile: true
model: Qwen/Qwen3-0.6B
device: cuda

algorithm: {name: sft}

data:
  path: openai/gsm8k
  subset: main
  prompt_field: question
  completion_field: answer
  max_tokens: 1024
  epochs: 2

trainer: {lr: 2e-5, batch_size: 64, warmup_steps: 10, schedule: cosine}

eval:
  sets: {test: {split: test}}
