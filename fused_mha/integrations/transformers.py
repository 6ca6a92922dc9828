"""Makes `attn_implementation="fused_mha"` available to Hugging Face Transformers."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .._arguments import refuse_context_parallel
from ..functional import attention
from ..varlen import varlen_attention
from ._transformers_mask import Mask, make_mask

NAME = "fused_mha"

# Models pass on keywords that have nothing to do with attention, so only these are refused, and
# those that a model's own eager attention takes.
_NOT_IMPLEMENTED = ("indices", "block_indices", "head_mask", "cache", "block_table")


def register() -> None:
    """Afterwards, pass `attn_implementation="fused_mha"` to `from_pretrained` or `from_config`."""
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)


_refused_by_file: dict[str, tuple[str, ...]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refused_keywords(file: str) -> tuple[str, ...]:
    if file not in _refused_by_file:
        eager = getattr(sys.modules.get(file), "eager_attention_forward", attend)
        _refused_by_file[file] = (*_NOT_IMPLEMENTED, *inspect.signature(eager).parameters)
    return _refused_by_file[file]


def _mask_options(mask: Mask | Tensor, keys: int) -> dict[str, Any]:
    if isinstance(mask, Mask):
        if mask.tensor is None and mask.shape[-1] == keys:
            return dict(mask.options)
        mask = mask.dense()
    return {"bias" if mask.is_floating_point() else "mask": mask}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]`, and gives `[B, S, H, D]`. A mask says all that is visible."""
    refuse_context_parallel()
    refused = [n for n in _refused_keywords(type(module).__module__) if others.get(n) is not None]
    if refused or output_attentions:
        raise NotImplementedError(
            f"fused_mha does not implement {refused[0] if refused else 'output_attentions'}: "
            'use attn_implementation="eager"'
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if attention_mask is not None:
        options = _mask_options(attention_mask, k.shape[1])
    else:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = {"causal": bool(is_causal)}
        if sliding_window is not None:
            options["window"] = (sliding_window - 1, sliding_window - 1)

    bias = options.get("bias")
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    if bias is not None:
        options["bias"] = bias if bias.dtype == q.dtype else bias.float()
    if (sinks := sinks if s_aux is None else s_aux) is not None:
        options["sinks"] = sinks if sinks.dim() == 1 else sinks.flatten()
    options.update(scale=scaling, softcap=softcap, dropout_p=dropout)

    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        return _attend_packed(q, k, v, cu_seq_lens_q, cu_seq_lens_k, options).contiguous(), None
    return attention(q, k, v, **options).contiguous(), None


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor, options: dict[str, Any]
) -> Tensor:
    """The offsets count through the whole batch, and overrule what `position_ids` suggest."""
    options.pop("segment_ids", None)
    if not any(name in options for name in ("mask", "bias", "kv_lengths")):
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return varlen_attention(*packed, q_offsets, kv_offsets, **options).unflatten(0, q.shape[:2])

    def documents(rows: Tensor, offsets: Tensor) -> Tensor:
        index = torch.arange(rows.shape[0] * rows.shape[1], device=rows.device)
        return torch.bucketize(index, offsets.to(rows.device), right=True).view(rows.shape[:2])

    ids = documents(q, q_offsets), documents(k, kv_offsets)
    return attention(q, k, v, segment_ids=ids, **options)
