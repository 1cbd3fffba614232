# yaml-language-server: $schema=../recipe.schema.json
# DAPO on GSM8K: clip-higher, dynamic sampling, a token-level loss and overlong shaping.
# Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

algorithm: {name: dapo, kl_coef: 0}
rollout: {group_size: 16}
trainer: {minibatches: 4}
