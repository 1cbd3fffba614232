# yaml-language-server: $schema=../recipe.schema.json
# A reward model: GPT-2 learns to go on cheerfully. Hardware: any laptop.
compile: true
model: distilbert/distilgpt2
steps: 20

data: {path: openings.csv}  # the starts of film reviews, written by a model

rewards:
  - model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    name: sentiment
    args: {label: POSITIVE, max_tokens: 64}

rollout: {prompts_per_step: 4, max_new_tokens: 16}
algorithm: {kl_coef: 0.02}
trainer: {lr: 3e-5}
eval: {every: 10, holdout: 16, samples: 8, temperature: 1}
