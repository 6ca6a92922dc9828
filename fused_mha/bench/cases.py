"""The problems that are timed: shapes from real models, by family."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
    pattern: str = ""  # See `patterns.py`.
    window: int = 0  # The last so many keys are visible, or all if 0.
    softcap: float = 0
    dropout_p: float = 0
    has_bias: bool = False  # `[1, H, Sq, Sk]`, and trained.
    trains: bool = True

    def _shapes(self) -> Sequence[tuple[int, ...]]:
        if self.operation == "attention":
            return [
                (self.batch, self.queries, self.heads, self.head_size),
                (self.batch, self.keys, self.kv_heads, self.head_size),
                (self.batch, self.keys, self.kv_heads, self.value_size),
                *[(1, self.heads, self.queries, self.keys)] * self.has_bias,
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


def parse_case(
    name: str, family: str, shape: str, causal: bool = False, dtype: str = "bfloat16", **more: Any
) -> Case:
    """`shape` is `B,S,H,D`. The last three may be `a/b`: queries/keys, heads/kv heads, D/Dv."""
    fields = [field.strip().split("/") for field in shape.split(",")]
    valid = all(len(f) <= 2 and all(n.isdecimal() and int(n) > 0 for n in f) for f in fields)
    if not valid or len(fields) != 4 or len(fields[0]) != 1:
        raise ValueError(f"a shape is four positive sizes such as 2,4096,32/8,128; got {shape!r}")
    (batch, _), lengths, heads, sizes = ((int(f[0]), int(f[-1])) for f in fields)
    if heads[0] % heads[1]:
        raise ValueError(f"heads must be a multiple of key heads, got {heads[0]}/{heads[1]}")
    return Case(name, family, batch, *lengths, *heads, *sizes, causal, dtype, **more)


CASES = (
    parse_case("llama_8k", "dense", "2,8192,32/8,128", causal=True),
    parse_case("llama_2k", "dense", "8,2048,32/8,128", causal=True),
    parse_case("gpt2_1k", "dense", "32,1024,12,64", causal=True),
    parse_case("flux_4608", "dense", "1,4608,24,128"),
    parse_case("bert_512", "dense", "64,512,16,64", dtype="float16"),
    parse_case("gemma_d256", "dense", "2,4096,16/8,256", causal=True),
    parse_case("mla_192_128", "dense", "1,4096,64,192/128", causal=True),
    parse_case("vit_197", "odd", "256,197,12,64"),
    parse_case("sd15_d40", "odd", "8,4096,8,40", dtype="float16"),
    parse_case("sdxl_cross_77", "odd", "8,4096/77,10,64", dtype="float16"),
    parse_case("vae_d512", "odd", "1,16384,1,512", trains=False),
    parse_case("tabular_20", "odd", "8192,20,6,32"),
    parse_case("roformer_freq_16bit", "odd", "1602,62,8,64", dtype="float16"),
    parse_case("bert_padded", "mask", "64,512,16,64", pattern="pad"),
    parse_case("bert_padded_dropout", "mask", "64,512,16,64", pattern="pad", dropout_p=0.1),
    parse_case("llama_left_padded", "mask", "8,2048,32/8,128", causal=True, pattern="leftpad"),
    parse_case("llama_packed_docs", "mask", "2,8192,32/8,128", causal=True, pattern="docs"),
    parse_case(
        "gemma2_window_softcap", "mask", "1,8192,16/8,256", causal=True, window=4096, softcap=50
    ),
    parse_case("window_512", "mask", "2,8192,32/8,128", causal=True, window=512),
    parse_case("t5_bias", "bias", "32,512,12,64", has_bias=True),
    parse_case("t5_bias_padded", "bias", "32,512,12,64", pattern="pad", has_bias=True),
    parse_case("triangle_384", "bias", "384,384,4,32", has_bias=True),
    parse_case("swin_49", "bias", "4096,49,4,32", has_bias=True),
    parse_case("pair_bias_2k", "bias", "4,2048,16,48", has_bias=True),
    parse_case("roformer_time", "fp32", "124,801,8,64", dtype="float32"),
    parse_case("roformer_freq", "fp32", "1602,62,8,64", dtype="float32"),
    parse_case("causal_4k_fp32", "fp32", "2,4096,16,128", causal=True, dtype="float32"),
    parse_case("bert_padded_fp32", "fp32", "32,512,12,64", dtype="float32", pattern="pad"),
    parse_case("roformer_time_dropout", "fp32", "124,801,8,64", dtype="float32", dropout_p=0.1),
    parse_case("pair_bias_fp32", "fp32", "256,256,4,32", dtype="float32", has_bias=True),
    parse_case("csr_half_512", "sparse", "16,512,16,32", dtype="float32", pattern="randomeach:0.5"),
    parse_case("csr_bigbird_4k", "sparse", "4,4096,12,64", pattern="bigbird"),
    parse_case("csr_random_5pct", "sparse", "4,4096,12,64", pattern="random:0.05"),
    parse_case("csr_graph_16k", "sparse", "1,16384,8,64", pattern="random:0.002"),
    parse_case("decode_b1_32k", "decode", "1,1/32768,32/8,128", trains=False),
    parse_case("decode_b64_4k", "decode", "64,1/4096,32/8,128", trains=False),
    parse_case("decode_ragged", "decode", "32,1/8192,32/8,128", pattern="pad", trains=False),
    parse_case("decode_b8_1k", "decode", "8,1/1024,32/8,128", trains=False),
    *(
        parse_case(
            f"{name}_{operation}", "interleaved", shape, dtype="float16", operation=operation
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
