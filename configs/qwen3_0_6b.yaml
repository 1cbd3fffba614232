# yaml-language-server: $schema=../recipe.schema.json
# Qwen3-0.6B on GSM8K. Hardware: 1 GPU of 24 GB.
compile: true
model: Qwen/Qwen3-0.6B
steps: 300
device: cuda

data:
  path: openai/gsm8k
  subset: main
  prompt_field: question
  prompt_template: '{question} Put the final answer in \boxed{}.'
  max_prompt_tokens: 512

rewards:
  - builtin: math

rollout:
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 2048

algorithm:
  kl_coef: 0.001

trainer:
  lr: 1e-6
  warmup_steps: 10

eval:
  every: 50
  sets: {test: {split: test}}
