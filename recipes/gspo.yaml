# yaml-language-server: $schema=../recipe.schema.json
# GSPO on GSM8K: one ratio for each completion, which is clipped whole.
# Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

algorithm: {name: gspo, kl_coef: 0}
trainer: {minibatches: 4}
