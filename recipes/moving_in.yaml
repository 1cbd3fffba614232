# yaml-language-server: $schema=../recipe.schema.json
# Reward functions as written for TRL and for verl, on a mix of two data sets. Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

data:
  weight: 3
  mix:
    sums: {task: arithmetic, prompt_field: prompt, prompt_template: null, weight: 1}

rewards:
  - {function: moving_in.py:compute_score, style: verl}
  - {function: moving_in.py:boxed, style: trl, weight: 0.1}
