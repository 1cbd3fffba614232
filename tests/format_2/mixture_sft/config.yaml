compile: false
model: mixture
revision: null
steps: 4
seed: 0
device: cpu
output_dir: mixture_sft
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
  completion_field: completion
  min_reward: null
  choices_field: null
  choices_answer: auto
  prompt_template: null
  system_prompt: null
  chat_template: null
  max_tokens: 2048
  shuffle: true
  epochs: null
  chat_template_kwargs: {}
  weight: 1.0
  mix: {}
rewards: []
rollout: {}
algorithm:
  name: sft
trainer:
  lr: 0.001
  optimizer:
    name: adamw
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
  batch_size: 3
  warmup_steps: 0
  schedule: constant
  weight_decay: 0.0
  max_grad_norm: 1.0
  precision: fp32
  row_tokens: auto
  activation_checkpointing: auto
  lora: null
eval:
  every: 50
  limit: 500
  sets: {}
  holdout: null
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
cluster: null
