"""The problems that are timed: shapes from real models, by family."""

from dataclasses import dataclass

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

    def inputs(self, device: torch.device) -> list[Tensor]:
        """q, k, v and the output's gradient, each a contiguous `[B, S, H, D]`."""
        shapes = (
            (self.queries, self.heads, self.head_size),
            (self.keys, self.kv_heads, self.head_size),
            (self.keys, self.kv_heads, self.value_size),
            (self.queries, self.heads, self.value_size),
        )
        generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, self.dtype)
        return [
            torch.randn(self.batch, *shape, generator=generator, dtype=dtype, device=device)
            for shape in shapes
        ]

    def flops(self, training: bool) -> float:
        """Of the visible scores only. Training counts as 3.5 times forward."""
        pairs = self.queries * self.keys
        if self.causal:
            rows = min(self.queries, self.keys)
            pairs = rows * self.keys - rows * (rows - 1) // 2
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
)
