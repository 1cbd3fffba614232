# yaml-language-server: $schema=../recipe.schema.json
# Qwen3.5-0.8B on GSM8K. Hardware: 1 GPU of 24 GB.
# Install flash-linear-attention for its recurrent layers: see docs/models.md.
compile: true
defaults: [qwen3_0_6b]
model: Qwen/Qwen3.5-0.8B

rollout:
  max_new_tokens: 1024
