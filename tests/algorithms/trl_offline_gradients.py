"""Runs in TRL's environment: writes its SFT and DPO gradients for the cases of test_trl.py."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer, maybe_convert_to_chatml

folder = Path(sys.argv[1])
for name, case in json.loads((folder / "cases.json").read_text()).items():
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "output_dir": str(folder)} | case["settings"]
    kind, config = (SFTTrainer, SFTConfig) if name.startswith("sft") else (DPOTrainer, DPOConfig)
    tokenizer = AutoTokenizer.from_pretrained(case["model"], pad_token="<|endoftext|>")
    rows = Dataset.from_list([maybe_convert_to_chatml(row) for row in case["rows"]])
    trainer = kind(case["model"], args=config(**settings), train_dataset=rows, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    model = trainer.model.train()
    model.load_state_dict(load_file(folder / "policy.safetensors"))
    trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset))).backward()
    save_file({n: p.grad for n, p in model.named_parameters()}, folder / f"{name}.safetensors")
