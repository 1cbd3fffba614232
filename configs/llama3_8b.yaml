# yaml-language-server: $schema=../recipe.schema.json
# Llama 3.1 8B on GSM8K. Hardware: 8 GPUs of 80 GB, on one node.
# The model is gated: accept its licence on the hub, and run `hf auth login`.
compile: true
model: meta-llama/Llama-3.1-8B-Instruct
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
  engine: vllm
  prompts_per_step: 64
  group_size: 8
  max_new_tokens: 1024
  max_staleness: 1

algorithm:
  kl_coef: 0.001

trainer:
  lr: 1e-6
  warmup_steps: 10

eval:
  every: 50
  sets: {test: {split: test}}

cluster:
  trainer: {shards: 4}
  generator: {replicas: 4}
