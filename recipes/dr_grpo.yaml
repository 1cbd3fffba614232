# Dr. GRPO on GSM8K: no division by the standard deviation, or by each completion's length.
compile: true
defaults: [qwen3_0_6b]

algorithm: {name: dr_grpo, kl_coef: 0}
