# yaml-language-server: $schema=../recipe.schema.json
# REINFORCE++ on GSM8K: advantages normalised over the batch, and KL in each token's return.
# Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

algorithm: {name: reinforce_pp, kl_coef: 0.001}
rollout: {prompts_per_step: 64, group_size: 2}
trainer: {minibatches: 2}
