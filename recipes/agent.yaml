# yaml-language-server: $schema=../recipe.schema.json
# An agent that calls the model twice, with the `openai` client (the `judge` extra). Hardware: any laptop.
compile: true
defaults: [smollm2_135m]

data: {max_prompt_tokens: 96}

episodes: {agent: agent.py:three_numbers}

rewards:
  - builtin: environment

eval: {limit: 100, every: 5}
