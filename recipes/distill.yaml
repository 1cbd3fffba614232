# yaml-language-server: $schema=../recipe.schema.json
# On-policy distillation from a larger model, on the quick start's sums. Hardware: any laptop.
compile: true
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 15

algorithm: {name: distill, teacher: HuggingFaceTB/SmolLM2-360M-Instruct}

data: {task: arithmetic, system_prompt: Be brief.}

# With a weight of 0 it teaches nothing, and only shows the accuracy, as eval/test/math.
rewards:
  - {builtin: math, weight: 0}

rollout: {prompts_per_step: 32, group_size: 1, max_new_tokens: 12}
trainer: {lr: 1e-5}

eval:
  every: 5
  limit: 200
  sets: {test: {split: test}}
