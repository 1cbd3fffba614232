# yaml-language-server: $schema=../recipe.schema.json
# Qwen3-0.6B learns from Qwen3-8B on GSM8K's questions, with no reward. Hardware: 1 GPU of 48 GB.
compile: true
model: Qwen/Qwen3-0.6B
steps: 200
device: cuda

algorithm: {name: distill, teacher: Qwen/Qwen3-8B}

data:
  path: openai/gsm8k
  subset: main
  prompt_field: question
  max_prompt_tokens: 512

rollout: {prompts_per_step: 64, group_size: 2, max_new_tokens: 2048}
trainer: {lr: 5e-6, warmup_steps: 10}

eval:
  sets: {test: {split: test}}
