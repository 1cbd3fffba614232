# yaml-language-server: $schema=../recipe.schema.json
# Python problems from MBPP, rewarded by their unit tests. Hardware: 1 GPU of 24 GB.
# It runs the model's code with your rights. That is no sandbox: use a container or a spare machine.
compile: true
defaults: [qwen3_0_6b]

data:
  path: google-research-datasets/mbpp
  subset: full
  prompt_field: text
  prompt_template: '{text} Answer with one block of Python that passes these tests: {test_list}'
  chat_template_kwargs: {enable_thinking: false}

rewards:
  - {function: unit_tests.py:unit_tests, args: {seconds: 5, megabytes: 1024}, concurrency: 8}

rollout: {max_new_tokens: 512}
eval: {sets: {test: {split: test}}}
