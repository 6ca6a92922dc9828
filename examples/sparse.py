"""Two sparse patterns, forward and backward: Paddle's documented case, and a power-law graph."""

import argparse
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.benchmark import Timer

import fused_mha


def milliseconds(step: Callable[[], object]) -> float:
    return Timer("step()", globals={"step": step}).timeit(5).mean * 1e3


def paddle_case(batch: int) -> None:
    """Each head has its own half-full pattern, and both dense masks hide a tenth more."""
    heads, length, size = 16, 512, 32
    inputs = [torch.randn(batch, heads, length, size, requires_grad=True) for _ in range(3)]
    query, key, value = inputs
    pattern = torch.rand(batch, heads, length, length) < 0.5
    key_padding_mask = (torch.rand(batch, length) < 0.9).float()
    attn_mask = (torch.rand(length, length) < 0.9).float()
    # Heads have unequal numbers of entries, so all their rows form one CSR matrix.
    mask = fused_mha.prepare_mask(pattern.flatten(0, 2).to_sparse_csr(), pattern.shape)
    dense = pattern & (key_padding_mask != 0)[:, None, None] & (attn_mask != 0)

    def ours() -> tuple[Tensor, ...]:
        out = fused_mha.sparse_attention(query, key, value, mask, key_padding_mask, attn_mask)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    def pytorch() -> tuple[Tensor, ...]:
        out = F.scaled_dot_product_attention(query, key, value, dense)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    difference = max((a - b).abs().max().item() for a, b in zip(ours(), pytorch(), strict=True))
    print(f"Paddle's case: {mask}")
    print(
        f"  a step takes {milliseconds(ours):.2f} ms, and PyTorch's {milliseconds(pytorch):.2f} ms"
    )
    print(f"  the output and gradients differ by at most {difference:.1e}")


def power_law_graph(nodes: int, edges: int) -> Tensor:
    """Row `i` lists the nodes that `i` attends to. A few have most edges, in both directions."""
    ends = (torch.rand(2, edges) ** 3 * nodes).long().clamp(max=nodes - 1)
    rows, columns = torch.randperm(nodes)[ends]
    offsets = F.pad(rows.bincount(minlength=nodes).cumsum(0), (1, 0))
    # Columns need no order, and may repeat.
    parts = offsets, columns[rows.argsort()], torch.ones(edges, dtype=torch.bool)
    return torch.sparse_csr_tensor(*parts, (nodes, nodes), check_invariants=False)


class GraphAttention(nn.Module):
    def __init__(self, heads: int = 4, size: int = 32) -> None:
        super().__init__()
        self.heads, self.width = heads, heads * size
        self.qkv, self.out = (
            nn.Linear(self.width, 3 * self.width),
            nn.Linear(self.width, self.width),
        )

    def forward(self, x: Tensor, graph: fused_mha.PreparedMask) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(1)
        return x + self.out(fused_mha.attention(q, k, v, mask=graph).flatten(1))


def graph_case(nodes: int) -> None:
    csr = power_law_graph(nodes, 20 * nodes)
    graph, layer = fused_mha.prepare_mask(csr), GraphAttention()
    x, optimizer = torch.randn(nodes, layer.width), torch.optim.Adam(layer.parameters(), 1e-2)
    losses = []

    def step() -> None:
        loss = (layer(x, graph) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    print(f"A graph whose longest row has {int(csr.crow_indices().diff().max()):,} edges: {graph}")
    print(f"  a training step takes {milliseconds(step):.2f} ms")
    print(f"  the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}")


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 1, help="of Paddle's case")
    parser.add_argument("--nodes", type=int, default=10**6 if on_gpu else 5000)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.manual_seed(0)
    torch.set_default_device("cuda" if on_gpu else "cpu")
    paddle_case(arguments.batch)
    graph_case(arguments.nodes)


if __name__ == "__main__":
    main()
