# yaml-language-server: $schema=../recipe.schema.json
# CISPO on GSM8K: the importance weight is clipped, so every token keeps a gradient.
# Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

algorithm: {name: cispo, kl_coef: 0}
trainer: {minibatches: 4}
