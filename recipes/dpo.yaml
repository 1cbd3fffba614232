# yaml-language-server: $schema=../recipe.schema.json
# DPO teaches a small model to prefer a plain answer to a hedged one. Hardware: any laptop.
compile: true
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 16

algorithm: {name: dpo, beta: 0.1}

data: {path: sums.csv}

trainer: {lr: 1e-5, batch_size: 8}
eval: {holdout: 32, every: 8}
