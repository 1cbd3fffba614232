# yaml-language-server: $schema=../recipe.schema.json
# A reasoning-gym task with its own scorer (the `gym` extra). Hardware: any laptop.
compile: true
defaults: [smollm2_135m]

data:
  task: reasoning_gym/chain_sum
  task_args: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
  system_prompt: Answer with the number alone.

rewards:
  - builtin: reasoning_gym

rollout: {max_new_tokens: 24}
eval: {limit: 100, sets: {test: {split: test}}}
