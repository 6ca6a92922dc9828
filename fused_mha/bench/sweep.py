"""Seeded random cases of realistic sizes, to find what the fixed ones hide."""

import random
from collections.abc import Iterator
from typing import Any

from .cases import Case, parse_case

_HEAD_SIZES = (8, 16, 32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256, 512)
_MOST_SCORES = 2**28  # Peers that make all of them must fit a GPU.


def _length(draw: random.Random) -> int:
    exponent = draw.uniform(3, 15)
    return 2 ** round(exponent) if draw.random() < 0.5 else round(2**exponent)


def _case(draw: random.Random) -> Case | None:
    keys, size = _length(draw), draw.choice(_HEAD_SIZES)
    queries = draw.choices([keys, draw.choice([1, 1, 4]), _length(draw)], [7, 2, 1])[0]
    kv_heads, group = draw.choice([1, 2, 4, 8, 12, 16]), draw.choice([1, 1, 1, 4, 8])
    heads = kv_heads * group
    batch = max(2 ** draw.randint(20, 26) // (max(queries * heads, keys * kv_heads) * size), 1)
    if batch * heads * queries * keys > _MOST_SCORES or heads > 64:
        return None
    choices: list[dict[str, Any]] = [{}, {}, {"pattern": "pad"}, {"has_bias": True}]
    choices += [{"dropout_p": 0.1}, {"softcap": 30}]
    if queries == keys:
        choices += [{"causal": True}] * 3
        choices += [{"causal": True, "pattern": pattern} for pattern in ("leftpad", "docs")]
        choices.append({"causal": True, "window": keys // 4})
    options = draw.choice(choices)
    dtype = draw.choice(["bfloat16", "bfloat16", "float16", "float32"])
    shape = f"{batch},{queries}/{keys},{heads}/{kv_heads},{size}"
    name = " ".join([shape, dtype, *(f"{key}={value}" for key, value in options.items())])
    return parse_case(name, "random", shape, dtype=dtype, trains=queries > 4, **options)


def random_cases() -> Iterator[Case]:
    """Without end, and always the same."""
    draw = random.Random(0)
    while True:
        if case := _case(draw):
            yield case
