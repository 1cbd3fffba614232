# yaml-language-server: $schema=../recipe.schema.json
# gpt-oss-20b with LoRA on GSM8K. Hardware: 2 GPUs of 80 GB.
# Its MXFP4 experts are dequantised, so the trainer and the generator each hold 42 GB.
compile: true
defaults: [qwen3_8b]
model: openai/gpt-oss-20b

data:
  chat_template_kwargs: {reasoning_effort: low}

rollout:
  prompts_per_step: 16

trainer:
  lr: 1e-5
  lora: {rank: 16, alpha: 32}

cluster:
  trainer: {shards: 1}
  generator: {replicas: 1}
