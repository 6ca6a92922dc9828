"""Packs a padded batch for the varlen functions, and pads their result."""

import torch
import torch.nn.functional as F
from torch import Tensor


def index_first_axis(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The rows in either mask, their indices and offsets, the longest item, and the used counts."""
    is_used = attention_mask != 0
    is_kept = is_used if unused_mask is None else is_used | (unused_mask != 0)
    indices, lengths = is_kept.flatten().nonzero()[:, 0], is_kept.sum(1)
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, offsets, int(lengths.max()), is_used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    zeros = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return zeros.index_copy_(0, indices, hidden_states).unflatten(0, (batch, seqlen))
