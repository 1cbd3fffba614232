# yaml-language-server: $schema=../recipe.schema.json
# The quick start: a small model learns to answer sums. Hardware: any laptop.
compile: true
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20

data:
  task: arithmetic
  system_prompt: Be brief.

rewards:
  - builtin: math

rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 12

algorithm:
  kl_coef: 0.001

trainer:
  lr: 1e-5

eval:
  every: 10
  limit: 200
  sets: {test: {split: test}}
