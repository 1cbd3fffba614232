# yaml-language-server: $schema=../recipe.schema.json
# SFT teaches a small model to put its answer in tags, as a cold start for `tagged`. Hardware: any laptop.
compile: true
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 16

algorithm: {name: sft}

data:
  path: sums.csv
  system_prompt: Be brief.

trainer: {lr: 5e-5, batch_size: 8}
eval: {holdout: 32, every: 8}
