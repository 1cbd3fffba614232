# yaml-language-server: $schema=../recipe.schema.json
# Your own reward function beside a built-in: right answers, in few tokens.
compile: true
defaults: [smollm2_135m]

rewards:
  - builtin: math
  - {function: brevity.py:brevity, weight: 0.2}
