"""How the kernels address tensors: by two batch dimensions and three more, with 16-byte loads."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

_LOAD_BYTES = 16

Address = tuple[int, tuple[int, ...]]
"""A pointer, and five strides in elements."""


def pointer(tensor: Tensor) -> int:
    """Never null, which stands for no tensor. A meta tensor's shows its alignment."""
    return tensor.data_ptr() + _LOAD_BYTES if tensor.is_meta else tensor.data_ptr() or _LOAD_BYTES


def _merged_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these dimensions as one, if there is one."""
    merged, count = 0, 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if count == 1:
            merged = stride
        elif size != 1 and stride != merged * count:
            return None
        count *= size
    return merged if count > 1 else 0


@lru_cache(maxsize=4096)
def _strides(
    shape: Sequence[int], strides: Sequence[int], split: int, load_elements: int
) -> tuple[int, ...] | None:
    if 0 in shape:
        return (0,) * 5
    outer = _merged_stride(shape[:split], strides[:split])
    batch = _merged_stride(shape[split:-3], strides[split:-3])
    if outer is None or batch is None:
        return None
    row, head, channel = (s if n > 1 else 0 for n, s in zip(shape[-3:], strides[-3:], strict=True))
    if load_elements:
        has_gaps = shape[-1] > 1 and channel != 1
        if has_gaps or any(stride % load_elements for stride in (outer, batch, row, head)):
            return None
    return outer, batch, row, head, channel


def address(tensor: Tensor, split: int) -> Address | None:
    """The batch dimensions before `split` are `outer`. None if they or the others do not merge."""
    strides = _strides(tensor.shape, tensor.stride(), split, 0)
    return None if strides is None else (pointer(tensor), strides)


def input_address(tensor: Tensor, split: int) -> Address | None:
    """Also None unless each row is contiguous and aligned for wide loads."""
    strides = _strides(tensor.shape, tensor.stride(), split, _LOAD_BYTES // tensor.itemsize)
    start = pointer(tensor)
    return None if strides is None or start % _LOAD_BYTES else (start, strides)


def has_aligned_rows(tensor: Tensor) -> bool:
    outer = (
        s * tensor.itemsize
        for n, s in zip(tensor.shape, tensor.stride()[:-1], strict=False)
        if n > 1
    )
    return tensor.stride(-1) == 1 and not any(n % _LOAD_BYTES for n in (pointer(tensor), *outer))


def choose_split(tensors: Sequence[Tensor], over_scores: Sequence[Tensor]) -> int:
    """The split of the batch dimensions that leaves the least to be copied."""

    def copies(split: int) -> list[int]:
        return [sum(address(t, split) is None for t in each) for each in (over_scores, tensors)]

    return min(range(tensors[0].dim() - 3), key=copies)


def mergeable_shape(shape: Sequence[int], batch: Sequence[int], split: int) -> list[int]:
    """The least that `shape` can grow to, so that each side of `split` broadcasts whole or not."""
    sides = (slice(0, split), slice(split, len(batch)))
    grown = [batch[side] if any(n > 1 for n in shape[side]) else shape[side] for side in sides]
    return [*grown[0], *grown[1], *shape[-3:]]


def addressable_like(tensor: Tensor) -> Tensor:
    """An empty stand-in for `tensor` that has an address under every split."""
    *leading, channels = tensor.shape
    padding = -channels % (_LOAD_BYTES // tensor.itemsize)
    return tensor.new_empty((*leading, channels + padding))[..., :channels]
