"""The problems that are timed: shapes from real models, by family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    causal: bool = False
    dtype: str = "bfloat16"
    operation: str = "attention"  # Or, on an interleaved projection, "qk", "valatt" or "fused".

    def _shapes(self) -> Sequence[tuple[int, ...]]:
        if self.operation == "attention":
            return [
                (self.batch, self.queries, self.heads, self.head_size),
                (self.batch, self.keys, self.kv_heads, self.head_size),
                (self.batch, self.keys, self.kv_heads, self.value_size),
                (self.batch, self.queries, self.heads, self.value_size),
            ]
        qkv, out = ((self.keys, self.batch, self.heads * n * self.head_size) for n in (3, 1))
        matrix = (self.batch * self.heads, self.keys, self.keys)
        return {"qk": [qkv, matrix], "valatt": [qkv, matrix, out], "fused": [qkv, out]}[
            self.operation
        ]

    def inputs(self, device: torch.device) -> list[Tensor]:
        """The operation's tensors, such as q, k and v, and last the output's gradient."""
        generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, self.dtype)
        return [
            torch.randn(shape, generator=generator, dtype=dtype, device=device)
            for shape in self._shapes()
        ]

    def flops(self, training: bool) -> float:
        """Of the visible scores only. Training attention counts as 3.5 times its forward."""
        pairs = self.queries * self.keys
        if self.causal:
            rows = min(self.queries, self.keys)
            pairs = rows * self.keys - rows * (rows - 1) // 2
        if self.operation in ("qk", "valatt"):
            return 2.0 * self.batch * self.heads * pairs * self.head_size * (3 if training else 1)
        forward = 2.0 * self.batch * self.heads * pairs * (self.head_size + self.value_size)
        return forward * (3.5 if training else 1)


def parse_case(
    name: str, family: str, shape: str, causal: bool = False, dtype: str = "bfloat16"
) -> Case:
    """`shape` is `B,S,H,D`. The last three may be `a/b`: queries/keys, heads/kv heads, D/Dv."""
    fields = [field.strip().split("/") for field in shape.split(",")]
    valid = all(len(f) <= 2 and all(n.isdecimal() and int(n) > 0 for n in f) for f in fields)
    if not valid or len(fields) != 4 or len(fields[0]) != 1:
        raise ValueError(f"a shape is four positive sizes such as 2,4096,32/8,128; got {shape!r}")
    (batch, _), lengths, heads, sizes = ((int(f[0]), int(f[-1])) for f in fields)
    if heads[0] % heads[1]:
        raise ValueError(f"heads must be a multiple of key heads, got {heads[0]}/{heads[1]}")
    return Case(name, family, batch, *lengths, *heads, *sizes, causal, dtype)


CASES = (
    parse_case("llama_8k", "dense", "2,8192,32/8,128", causal=True),
    parse_case("llama_2k", "dense", "8,2048,32/8,128", causal=True),
    parse_case("gpt2_1k", "dense", "32,1024,12,64", causal=True),
    parse_case("flux_4608", "dense", "1,4608,24,128"),
    parse_case("bert_512", "dense", "64,512,16,64", dtype="float16"),
    parse_case("gemma_d256", "dense", "2,4096,16/8,256", causal=True),
    parse_case("mla_192_128", "dense", "1,4096,64,192/128", causal=True),
    *(
        replace(
            parse_case(f"{name}_{operation}", "interleaved", shape, dtype="float16"),
            operation=operation,
        )
        for name, shape in (
            ("bert_512", "32,512,16,64"),
            ("bert_128", "128,128,16,64"),
            ("squad_385", "32,385,16,64"),
            ("nmt_33", "256,33,16,64"),
        )
        for operation in ("qk", "valatt", "fused")
    ),
)
