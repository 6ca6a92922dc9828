"""The definition of attention, written plainly. It shares no code with the package."""

import torch


def attention(
    q,
    k,
    v,
    *,
    causal=False,
    window=None,
    mask=None,
    bias=None,
    q_lengths=None,
    kv_lengths=None,
    segment_ids=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout_factors=None,
    float32_sums=False,
):
    """Returns the output and the LSE, computed in the dtype of `q`.

    `dropout_factors` multiplies the probabilities. `float32_sums` rounds `scores + bias` as every
    dtype but float64 does.
    """
    *batch, queries, heads, head_size = q.shape
    keys, kv_heads = k.shape[-3:-1]
    i = torch.arange(queries, device=q.device)[:, None]
    j = torch.arange(keys, device=q.device)

    def per_item(lengths, default):
        lengths = torch.full(batch, default) if lengths is None else lengths
        return lengths.to(q.device).long()[..., None, None, None]

    q_length, kv_length = per_item(q_lengths, queries), per_item(kv_lengths, keys)
    shift = kv_length - q_length
    if kv_lengths is not None and q_lengths is None:
        shift = shift.clamp(min=0)
    if causal == "top_left":
        shift = shift * 0

    group = heads // kv_heads if kv_heads else 1
    q = torch.where(i < q_length, q.transpose(-2, -3), 0)
    k, v = (
        torch.where(j[:, None] < kv_length, t.transpose(-2, -3), 0).repeat_interleave(group, -3)
        for t in (k, v)
    )

    scores = q @ k.mT * (head_size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
        if float32_sums:
            rounding = scores.float().double() - scores
            scores = scores + rounding.detach().nan_to_num(0)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (i + shift - j).abs()

    visible = (i < q_length) & (j < kv_length)
    if causal:
        visible = visible & (j <= i + shift)
    left, right = window or (None, None)
    if left is not None and 0 <= left < 2**40:
        visible = visible & (i + shift - left <= j)
    if right is not None and 0 <= right < 2**40:
        visible = visible & (j <= i + shift + right)
    if mask is not None:
        visible = visible & (mask != 0)
    if segment_ids is not None:
        q_ids, kv_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        visible = visible & (q_ids[..., None, :, None] == kv_ids[..., None, None, :])
    scores = torch.where(visible, scores, -torch.inf)

    sink = scores.new_full((1,), -torch.inf) if sinks is None else sinks[:, None, None]
    sink = torch.where(i < q_length, sink, -torch.inf).expand(*scores.shape[:-1], 1)
    logits = torch.cat([scores, sink], -1)
    is_empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = torch.where(is_empty, 0, logits)
    probabilities = torch.where(is_empty, 0, logits.softmax(-1))[..., :-1]
    # Not logsumexp, whose gradient is wrong once the result has rounded log(n) away.
    peak = logits.detach().amax(-1, keepdim=True)
    lse = peak + (logits - peak).exp().sum(-1, keepdim=True).log()
    if dropout_factors is not None:
        probabilities = probabilities * dropout_factors
    out = probabilities.to(v.dtype) @ v
    return out.transpose(-2, -3), torch.where(is_empty, -torch.inf, lse).squeeze(-1)


def slots(tensor, heads, count):
    """The `count` tensors `[B, S, H, D]` that an interleaved `[S, B, H * count * D]` holds."""
    length, batch, width = tensor.shape
    by_slot = tensor.reshape(length, batch, heads, count, width // heads // count)
    return by_slot.transpose(0, 1).unbind(3)


def interleaved_product(name, tensors, heads):
    count = 3 if "selfatt" in name else 2
    if name.endswith("qk"):
        q = slots(tensors[0], heads, 3 if count == 3 else 1)[0]
        k = slots(tensors[-1], heads, count)[-2]
        return (torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5).flatten(0, 1)
    v = slots(tensors[0], heads, count)[-1]
    weights = tensors[1].unflatten(0, (v.shape[0], heads))
    return torch.einsum("bhij,bjhd->ibhd", weights, v).flatten(2)
