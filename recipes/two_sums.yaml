# yaml-language-server: $schema=../recipe.schema.json
# An environment: after the quick start's sum comes a second question. Hardware: any laptop.
compile: true
defaults: [smollm2_135m]

data: {max_prompt_tokens: 64}

episodes: {environment: two_sums.py:TwoSums, max_turns: 2}

rewards:
  - builtin: environment

rollout: {max_new_tokens: 48}
eval: {limit: 100}
