# yaml-language-server: $schema=../recipe.schema.json
# A mixture of experts learns to give a sum within 7 tokens, with router replay and LoRA on its experts.
# Hardware: a laptop with 16 GB.
compile: true
defaults: [smollm2_135m]
model: ibm-granite/granite-3.1-1b-a400m-instruct
steps: 10

rollout:
  max_new_tokens: 7

trainer:
  lr: 5e-5
  lora: {rank: 16}
