# yaml-language-server: $schema=../recipe.schema.json
# GRPO on sums whose answer must be in tags. It learns nothing until `sft` has run. Hardware: any laptop.
compile: true
defaults: [smollm2_135m]
steps: 10

rewards:
  - {builtin: regex, name: format, args: {pattern: '^<answer>\d+</answer>$'}, weight: 0.5}
  - {builtin: exact, weight: 0.5}

trainer: {lr: 2e-6}  # at the rate of the quick start, the model unlearns sums
eval: {limit: 100}
