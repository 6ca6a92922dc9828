"""Trains a small byte-level GPT twice, with fused_mha's attention and with PyTorch's.

Both copies start from the same weights and see the same batches, so their losses should agree. The
default sizes finish within a minute, on a CPU or on a GPU.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_mha

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

BYTES = 256
HEAD_SIZE = 64
SIZES = {
    "cpu": {"context": 128, "batch": 8, "layers": 2, "heads": 2, "steps": 150},
    "cuda": {"context": 4096, "batch": 8, "layers": 4, "heads": 8, "steps": 200},
}
SECONDS = 40


def fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return fused_mha.attention(q, k, v, causal=True)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary position encoding."""
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
        x = x + self.mix(attend(rotate(q, angles), rotate(k, angles), v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        frequencies = torch.logspace(0, -4, HEAD_SIZE // 2, device=tokens.device)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None, None] * frequencies
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles, attend)
        return self.head(x)


class Run:
    """One copy of the model, trained with one attention."""

    def __init__(self, model: GPT, attend: Attend, dtype: torch.dtype) -> None:
        self.model, self.attend, self.dtype = copy.deepcopy(model), attend, dtype
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, betas=(0.9, 0.95))
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.05, total_iters=20)
        self.seconds: list[float] = []

    def step(self, tokens: Tensor) -> float:
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self.model(tokens[:, :-1], self.attend)
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        value = loss.item()  # Waits for the device.
        self.seconds.append(time.perf_counter() - start)
        return value

    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.seconds)


def parse_arguments(device: str) -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="text; by default Python's help topics")
    for name, default in {**SIZES[device], "seconds": SECONDS}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    arguments = parser.parse_args()
    for name in (*SIZES[device], "seconds"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name} must be at least 1")
    try:
        text = arguments.file.read_bytes() if arguments.file else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= arguments.context:
        parser.error(f"the text has {len(text)} bytes, and needs more than --context")
    return arguments, text


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    arguments, text = parse_arguments(device)
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    passages = tokens.unfold(0, arguments.context + 1, 1)

    torch.manual_seed(0)
    model = GPT(arguments.layers, arguments.heads * HEAD_SIZE).to(device)
    ours, theirs = Run(model, fused_attention, dtype), Run(model, pytorch_attention, dtype)
    shape = (arguments.batch, arguments.context, arguments.heads, HEAD_SIZE)
    q = torch.empty(shape, dtype=dtype, device=device)
    print(f"{len(text):,} bytes of text, context {arguments.context}, {dtype} on {device}")
    print(f"attention runs on {fused_mha.explain(q, q, q, causal=True)}\n")

    print(f"{'step':>6}{'fused_mha':>12}{'PyTorch':>12}")
    deadline = time.monotonic() + arguments.seconds
    for step in range(1, arguments.steps + 1):
        batch = passages[torch.randint(len(passages), (arguments.batch,))].to(device).long()
        losses = ours.step(batch), theirs.step(batch)
        is_last = step == arguments.steps or time.monotonic() > deadline
        if step == 1 or is_last or step % max(arguments.steps // 10, 1) == 0:
            print(f"{step:>6}{losses[0]:>12.4f}{losses[1]:>12.4f}", flush=True)
        if is_last:
            break
    print(f"{'ms':>6}{ours.milliseconds():>12.1f}{theirs.milliseconds():>12.1f}  per step")


if __name__ == "__main__":
    main()
