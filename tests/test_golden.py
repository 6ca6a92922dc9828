"""Results recorded from ONNX Runtime, where the folder named by FUSED_MHA_GOLDEN has them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import check

import fused_mha

GOLDEN = Path(os.environ.get("FUSED_MHA_GOLDEN", Path(__file__).parents[2] / "shared" / "golden"))


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("onnxruntime/*.npz")), ids=lambda p: p.stem)
def test_onnxruntime(device, path):
    arguments = {
        name: array.tolist()
        if array.ndim == 0 or name == "window"
        else torch.tensor(array).to(device)
        for name, array in np.load(path).items()
    }
    expected = arguments.pop("out")
    torch.testing.assert_close(fused_mha.attention(**arguments), expected, atol=1e-4, rtol=1e-4)
    check(**{**arguments, **{name: arguments[name].half() for name in "qkv"}})
