"""Results recorded from ONNX Runtime and MXNet, where the folder FUSED_MHA_GOLDEN has them."""

import os
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from harness import assert_close, check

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


def mxnet_definition(op, tensors, heads):
    if "matmul" in op:
        return oracle.interleaved_product(op, tensors, heads)
    kind = "selfatt" if len(tensors) == 1 else "encdec"
    weights = oracle.interleaved_product(f"{kind}_qk", tensors, heads).softmax(-1)
    return oracle.interleaved_product(f"{kind}_valatt", [tensors[-1], weights], heads)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("mxnet/*.npz")), ids=lambda p: p.stem)
def test_mxnet(device, path):
    record = np.load(path)
    op, heads = record["op"].item(), record["heads"].item()
    names = ("queries_keys_values", "queries", "keys_values", "attention")
    names = [name for name in names if name in record]

    def load(name, dtype):
        return torch.tensor(record[name]).to(device, dtype)

    def step(run, dtype, rounding):
        leaves = [load(name, rounding).to(dtype).requires_grad_() for name in names]
        if record["grad_req"].item() == "add":
            for name, leaf in zip(names, leaves, strict=True):
                leaf.grad = load(f"init_d_{name}", rounding).to(dtype)
        out = run(leaves)
        out.backward(load("dout", rounding).to(dtype))
        return [out.detach(), *(leaf.grad for leaf in leaves)]

    def ours(tensors):
        return getattr(fused_mha, op)(*tensors, heads)

    def definition(tensors):
        return mxnet_definition(op, tensors, heads)

    results = ["out", *(f"d_{name}" for name in names)]
    expected = [load(name, torch.float32) for name in results]
    got = step(ours, torch.float32, torch.float32)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)

    half = torch.float16
    runs = [(ours, half), (definition, torch.float64), (definition, half)]
    for values in zip(results, *(step(run, dtype, half) for run, dtype in runs), strict=True):
        assert_close(*values, half)
