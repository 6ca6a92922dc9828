"""Results recorded from ONNX Runtime, MXNet and Paddle, where FUSED_MHA_GOLDEN has them."""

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


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("paddle/*.npz")), ids=lambda p: p.stem)
def test_paddle(device, regime, path):
    record = {name: torch.tensor(array).to(device) for name, array in np.load(path).items()}
    pattern, names = record["pattern"], ("query", "key", "value")
    csr = (pattern.flatten(0, 1) if "unequal" in path.stem else pattern).to_sparse_csr()
    masks = {name: record.get(name) for name in ("key_padding_mask", "attn_mask")}
    leaves = [record[name].requires_grad_() for name in names]
    out = fused_mha.sparse_attention(*leaves, csr, **masks)
    got = (out, *torch.autograd.grad(out, leaves, record["dout"]))
    expected = [record[name] for name in ("out", *(f"d_{name}" for name in names))]
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)

    def sparse(q, k, v, mask):
        heads_first = (t.transpose(1, 2) for t in (q, k, v))
        out, lse = fused_mha.sparse_attention(*heads_first, csr, **masks, return_lse=True)
        return out.transpose(1, 2), lse

    dense = pattern.unflatten(0, out.shape[:2]) != 0
    if masks["key_padding_mask"] is not None:
        dense &= masks["key_padding_mask"][:, None, None] != 0
    if masks["attn_mask"] is not None:
        dense &= masks["attn_mask"] != 0
    check(*(t.detach().half().transpose(1, 2) for t in leaves), function=sparse, mask=dense)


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
