# yaml-language-server: $schema=../recipe.schema.json
# Dr. GRPO on GSM8K: no division by the standard deviation, or by each completion's length.
# Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

algorithm: {name: dr_grpo, kl_coef: 0}
