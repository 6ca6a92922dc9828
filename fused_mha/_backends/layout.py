"""How the kernels address tensors: as `[outer, batch, row, head, channel]`, with 16-byte loads."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

_LOAD_BYTES = 16

Address = tuple[int, tuple[int, ...]]
"""A pointer, and five strides in elements."""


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


def output_address(tensor: Tensor, split: int) -> Address | None:
    """The batch dimensions before `split` are `outer`. None if they or the others do not merge."""
    strides = _strides(tensor.shape, tensor.stride(), split, 0)
    return None if strides is None else (tensor.data_ptr(), strides)


def input_address(tensor: Tensor, split: int) -> Address | None:
    """Also None unless each row is contiguous and aligned for wide loads."""
    strides = _strides(tensor.shape, tensor.stride(), split, _LOAD_BYTES // tensor.itemsize)
    pointer = tensor.data_ptr()
    return None if strides is None or pointer % _LOAD_BYTES else (pointer, strides)


def choose_split(tensors: Sequence[Tensor]) -> int:
    """The split of the batch dimensions that leaves the fewest tensors to be copied."""
    splits = range(tensors[0].dim() - 3)
    if len(splits) <= 1:
        return 0
    return min(splits, key=lambda split: sum(output_address(t, split) is None for t in tensors))


def addressable_like(tensor: Tensor) -> Tensor:
    """An empty stand-in for `tensor` that has an address under every split."""
    *leading, channels = tensor.shape
    padding = -channels % (_LOAD_BYTES // tensor.itemsize)
    return tensor.new_empty((*leading, channels + padding))[..., :channels]
