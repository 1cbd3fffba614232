"""Runs in TRL's environment: writes its gradients for the fixed batch of test_trl.py."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

folder = Path(sys.argv[1])
task = json.loads((folder / "task.json").read_text())
rows = [{"prompt": prompt} for prompt in task["prompts"] for _ in range(4)]


class Recorded(GRPOTrainer):
    def _generate_single_turn(self, *args, **kwargs):
        return task["completions"], *super()._generate_single_turn(*args, **kwargs)[1:]


def recorded_rewards(**_):
    return task["rewards"]


for name, settings in task["settings"].items():
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=len(rows),
        num_generations=4,
        num_iterations=2,  # so that it records the old log-probs
        max_completion_length=24,
        activation_checkpointing=False,
        report_to="none",
        **settings,
    )
    tokenizer = AutoTokenizer.from_pretrained(task["model"], padding_side="left", pad_token="<|endoftext|>")
    trainer = Recorded(
        task["model"], recorded_rewards, config, Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.current_gradient_accumulation_steps = 1
    model = trainer.model.train()
    model.load_state_dict(load_file(folder / "old.safetensors"))
    with torch.no_grad():
        inputs = trainer._generate_and_score_completions(rows)
    for weights in ("old", "new"):
        model.load_state_dict(load_file(folder / f"{weights}.safetensors"))
        model.zero_grad()
        trainer.compute_loss(model, inputs).backward()
        save_file({n: p.grad for n, p in model.named_parameters()}, folder / f"{name}-{weights}.safetensors")
