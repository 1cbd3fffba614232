compile: false
model: mixture
revision: null
steps: 4
seed: 0
device: cpu
output_dir: mixture_lora
profile: false
data:
  path: rows.jsonl
  task: null
  task_args: {}
  subset: null
  split: train
  encoding: null
  decimal_mark: null
  prompt_field: prompt
  answer_field: answer
  choices_field: null
  choices_answer: auto
  last_assistant_message: auto
  prompt_template: null
  system_prompt: null
  prefill: null
  chat_template: null
  max_prompt_tokens: 1024
  shuffle: true
  epochs: null
  chat_template_kwargs: {}
  weight: 1.0
  mix: {}
rewards:
- builtin: regex
  function: null
  style: forge_rl
  model: null
  judge: null
  name: null
  args:
    pattern: ^[ -~]
  weight: 1.0
  timeout: 10.0
  concurrency: 1
  retries: 0
  on_error: 0.0
rollout:
  engine: auto
  prompts_per_step: 2
  group_size: 4
  max_new_tokens: 12
  temperature: 1.0
  top_p: 1.0
  stop: []
  max_staleness: 2
  partial: true
  max_logprob_gap: 0.5
  vllm: {}
episodes: null
algorithm:
  name: grpo
  baseline: group
  scale: group
  std_epsilon: 1.0e-06
  ratio: token
  clip: objective
  clip_low: 0.2
  clip_high: 0.2
  aggregation: sequence
  kl_coef: 0.1
  kl_estimator: k3
  kl_in: loss
  entropy_coef: 0.0
  max_importance_weight: 2.0
  dynamic_rounds: 0
  overlong_fraction: 0.0
  overlong_penalty: 1.0
  advantage_function: null
  loss_function: null
trainer:
  lr: 0.01
  optimizer:
    name: adamw
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
  warmup_steps: 0
  schedule: constant
  weight_decay: 0.0
  max_grad_norm: 1.0
  minibatches: 1
  epochs: 1
  precision: fp32
  row_tokens: auto
  activation_checkpointing: auto
  lora:
    rank: 2
    alpha: 32.0
    targets: []
eval:
  every: 50
  limit: 500
  sets: {}
  holdout: null
  samples: 1
  temperature: 0.0
  patience: null
checkpoint:
  every: 2
  every_minutes: null
  keep: 2
  export_every: null
  best: null
  best_is: auto
logging:
  wandb: null
  tensorboard: false
  mlflow: null
  rollouts_every: 1
cluster: null
