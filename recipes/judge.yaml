# yaml-language-server: $schema=../recipe.schema.json
# The quick start, graded by another model (the `judge` extra). Hardware: any laptop, and a judge's server.
# Set JUDGE_URL and JUDGE_MODEL to any OpenAI-compatible server. These defaults are for Ollama on this machine.
compile: true
defaults: [smollm2_135m]

rewards:
  - judge:
      url: ${oc.env:JUDGE_URL,http://127.0.0.1:11434/v1}
      model: ${oc.env:JUDGE_MODEL,qwen2.5:1.5b}
      api_key: ${oc.env:JUDGE_KEY,none}
      rubric: 1 if the response ends with the reference answer, and 0 if it does not.
    args: {temperature: 0}

eval: {limit: 50}
