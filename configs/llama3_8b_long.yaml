# yaml-language-server: $schema=../recipe.schema.json
# Llama 3.1 8B with sequences of up to 131,072 tokens. Hardware: 8 GPUs of 80 GB, on one node.
# It shows the layout. Put your own long task in place of GSM8K.
compile: true
defaults: [llama3_8b]

rollout:
  prompts_per_step: 8
  max_new_tokens: 130560
  max_staleness: 0

cluster:
  colocate: true
  trainer: {shards: 1, context_parallel: 8}
  generator: {replicas: 8}
