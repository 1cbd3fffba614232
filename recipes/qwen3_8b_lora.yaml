# yaml-language-server: $schema=../recipe.schema.json
# Qwen3-8B with LoRA on GSM8K. Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]
model: Qwen/Qwen3-8B

data:
  max_prompt_tokens: 256
  chat_template_kwargs: {enable_thinking: false}

rollout:
  engine: torch  # it runs on the trainer's weights; vLLM's own copy would not fit
  prompts_per_step: 8
  max_new_tokens: 512

trainer:
  lr: 1e-5
  row_tokens: 2048
  lora: {rank: 16, alpha: 32}
