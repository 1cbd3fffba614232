import json
import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("case", [["H100", 128, None, None], ["RTX3090", 128, 2.0, 50]], ids=str)
def test_the_kernels_equal_dense_attention_forward_backward_and_in_decoding(case, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.cuda.interpreted", json.dumps(case)],
        env=os.environ | {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    found = json.loads(result.stdout.splitlines()[-1])
    assert {"attention forward", "attention backward", "attention decode"} <= set(found["launched"])
    assert found["errors"] == pytest.approx([0] * 5, abs=2e-5)
