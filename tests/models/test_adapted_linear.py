import pytest
import torch

from forge_rl.models import lora
from tests import tiny

LORA = {"rank": 4, "alpha": 8.0}


@pytest.mark.parametrize(("kind", "base"), [("qwen2", None), ("qwen2", "nf4"), ("gpt2", None)])
def test_a_layer_in_bf16_keeps_a_change_below_its_resolution(kind, base, folder_of):
    _, trainer, _ = tiny.build(folder_of(kind), trainer={"lora": LORA | {"base": base}, "precision": "bf16"})
    layer = next(iter(lora.adapted_layers(trainer.policy).values()))
    inputs = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        with lora.adapters_off([layer]):
            before = layer(inputs)
        assert torch.equal(layer(inputs), before)
        layer.lora_B["default"].weight.fill_(1e-4)
        exact = 2 * layer.lora_B["default"](layer.lora_A["default"](inputs))

        def kept(after):
            return float(((after.float() - before) * exact).sum() / exact.float().square().sum())

        assert kept(layer(inputs)) == pytest.approx(1, abs=0.1)
        assert kept(before + exact) < 0.3  # as peft adds it
