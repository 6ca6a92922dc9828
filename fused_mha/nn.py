"""`torch.nn.MultiheadAttention` on fused attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _ops
from ._arguments import refuse_context_parallel
from ._keywords import op_keywords
from ._problem import accumulator_dtype


def _stay_in_forward(*_: object) -> None:
    """`TransformerEncoderLayer` goes round its attention module, unless a hook watches that."""


class MultiheadAttention(torch.nn.MultiheadAttention):
    """PyTorch's module, with its constructor, call and state dict.

    Call it with `need_weights=False`, as PyTorch's transformer layers do: the weights are a matrix
    of all scores, which no fused kernel makes. A query that sees no key gives zeros, not NaN.

    Example:
        >>> x = torch.randn(10, 2, 32)
        >>> MultiheadAttention(32, 4)(x, x, x, need_weights=False)[0].shape
        torch.Size([10, 2, 32])
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.register_forward_pre_hook(_stay_in_forward)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        refuse_context_parallel()
        options: dict[str, Any] = {"dropout_p": self.dropout if self.training else 0.0}
        if query.is_nested:  # As `TransformerEncoder` makes them in inference.
            hides = key_padding_mask is not None or attn_mask is not None or is_causal
            if need_weights or hides or self._extra_keys() or not query is key is value:
                raise ValueError(
                    "a nested tensor takes only self-attention, with no mask or weights"
                )
            return self._attend_nested(query, options), None

        self._check_inputs(query, key, value)
        projections = [self._batch_first(t) for t in self._project(query, key, value)]
        batch, queries, keys = *projections[0].shape[:2], projections[-1].shape[1]
        shape = (batch, self.num_heads, queries, keys)
        options |= self._mask_options(key_padding_mask, attn_mask, is_causal, shape)

        weights = None
        if len(projections) < 3 and not need_weights and not self._extra_keys():
            q, kv = projections[0], projections[1] if len(projections) == 2 else None
            q = q if kv is None else q[:, :, 0]
            out = _ops.stacked_attention(q, kv, **op_keywords(**options))[0]
        else:
            q, k, v = (t for each in projections for t in each.unbind(2))
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
            if need_weights:
                weights = _weights(q, k, **options)
                out = (weights @ v.transpose(1, 2)).transpose(1, 2)
                weights = weights.mean(1) if average_attn_weights else weights
            else:
                out = _ops.attention(q, k, v, **op_keywords(**options))[0]

        if query.dim() == 2:
            out, weights = out[0], None if weights is None else weights[0]
        elif not self.batch_first:
            out = out.transpose(0, 1)
        return F.linear(out.flatten(-2), self.out_proj.weight, self.out_proj.bias), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch = slice(0, 1) if self.batch_first else slice(1, 2)
        if (
            query.dim() not in (2, 3)
            or not query.dim() == key.dim() == value.dim()
            or key.shape[:-1] != value.shape[:-1]
            or (query.dim() == 3 and query.shape[batch] != key.shape[batch])
            or [t.shape[-1] for t in (query, key, value)] != [self.embed_dim, self.kdim, self.vdim]
        ):
            front = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(
                f"query, key and value must be [{front}, width] or [length, width], with widths "
                f"{self.embed_dim}, {self.kdim} and {self.vdim} and as many keys as values, "
                f"got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """`[..., n, H, D]` each, where `n` of q, k and v come from one input and one product."""
        width, weight, bias = self.embed_dim, self.in_proj_weight, self.in_proj_bias
        counts = (
            [1, 1, 1] if weight is None or key is not value else [3] if query is key else [1, 2]
        )
        sizes = [count * width for count in counts]

        def split(tensor: Tensor | None) -> Any:
            return [tensor] * 3 if tensor is None or counts == [3] else tensor.split(sizes)

        apart = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        parts = (query, key, value), apart if weight is None else split(weight), split(bias)
        return [
            F.linear(*arguments).unflatten(-1, (count, self.num_heads, self.head_dim))
            for count, *arguments in zip(counts, *parts, strict=False)
        ]

    def _batch_first(self, projection: Tensor) -> Tensor:
        if projection.dim() == 4:
            return projection[None]
        return projection if self.batch_first else projection.transpose(0, 1)

    def _extra_keys(self) -> int:
        return (self.bias_k is not None) + self.add_zero_attn

    def _extended(self, rows: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            extra = learned.view(1, 1, *rows.shape[2:]).expand(rows.shape[0], -1, -1, -1)
            rows = torch.cat([rows, extra.to(rows.dtype)], 1)
        return F.pad(rows, (0, 0, 0, 0, 0, 1)) if self.add_zero_attn else rows

    def _mask_options(
        self, padding: Tensor | None, pairs: Tensor | None, is_causal: bool, shape: tuple[int, ...]
    ) -> dict[str, Any]:
        """Here true hides. `is_causal` is the caller's word for what `pairs` holds."""
        batch, heads, queries, keys = shape
        options: dict[str, Any] = {}
        if pairs is not None:
            _check_mask("attn_mask", pairs, (queries, keys), (batch * heads, queries, keys))
            pairs = pairs if pairs.dim() == 2 else pairs.unflatten(0, (batch, heads))
        if is_causal and not self._extra_keys():
            options["causal"], pairs = "top_left", None
        elif is_causal and pairs is None:
            raise ValueError("with add_bias_kv or add_zero_attn, is_causal needs an attn_mask")
        if padding is not None:
            _check_mask("key_padding_mask", padding, (batch, keys), *[(keys,)] * (batch == 1))
            padding = padding[..., None, None, :]

        for given in (t for t in (padding, pairs) if t is not None):
            mask = F.pad(given, (0, self._extra_keys())) if self._extra_keys() else given
            if mask.dtype == torch.bool:
                options["mask"] = options["mask"] & ~mask if "mask" in options else ~mask
            else:
                options["bias"] = options["bias"] + mask if "bias" in options else mask
        return options

    def _attend_nested(self, x: Any, options: dict[str, Any]) -> Tensor:
        items = x.unbind()
        lengths, rows = [len(item) for item in items], torch.cat(items)
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        (qkv,) = self._project(rows, rows, rows)
        out = _ops.stacked_attention(qkv, None, offsets, offsets, **op_keywords(**options))[0]
        out = F.linear(out.flatten(-2), self.out_proj.weight, self.out_proj.bias)
        if x.layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(out, x.offsets())
        return torch.nested.as_nested_tensor(list(out.split(lengths)))


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or float, got {mask.dtype}")
    if not any(mask.dim() == len(shape) and mask.shape == shape for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must be {expected}, got {list(mask.shape)}")


def _weights(
    q: Tensor,
    k: Tensor,
    dropout_p: float,
    causal: object = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`[B, H, Sq, Sk]`, after dropout."""
    queries, keys = (t.transpose(1, 2).to(accumulator_dtype(q)) for t in (q, k))
    with torch.autocast(q.device.type, enabled=False):
        scores = (queries * q.shape[-1] ** -0.5) @ keys.mT
    if bias is not None:
        scores = scores + bias
    if causal:
        earlier = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        mask = earlier if mask is None else mask & earlier
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return F.dropout(weights.to(q.dtype), dropout_p)


def convert[Model: torch.nn.Module](model: Model) -> Model:
    """Turns each `torch.nn.MultiheadAttention` of `model` into ours, in place, and returns `model`.

    Parameters, hooks and optimizers stay as they are. So do subclasses, which may differ.

    Example:
        >>> layer = convert(torch.nn.TransformerEncoderLayer(32, 4))
        >>> isinstance(layer.self_attn, MultiheadAttention)
        True
    """
    for module in model.modules():
        if type(module) is torch.nn.MultiheadAttention:
            module.__class__ = MultiheadAttention
            module.register_forward_pre_hook(_stay_in_forward)
    return model
