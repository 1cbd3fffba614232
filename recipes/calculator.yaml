# yaml-language-server: $schema=../recipe.schema.json
# GSM8K with a calculator that the model may call. Hardware: 1 GPU of 24 GB.
compile: true
defaults: [qwen3_0_6b]

data:
  chat_template_kwargs: {enable_thinking: false}

episodes:
  tools: [calculator.py:calculate]
  max_turns: 6

rollout: {max_new_tokens: 1024}
