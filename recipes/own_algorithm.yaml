# yaml-language-server: $schema=../recipe.schema.json
# Your own advantage and loss functions, on the quick start's sums.
compile: true
defaults: [smollm2_135m]

algorithm:
  advantage_function: own_algorithm.py:above_median
  loss_function: own_algorithm.py:reinforce
