import pytest
import torch
from harness import check, make_qkv, ours

from fused_mha import merge_attention


@pytest.mark.parametrize("stacked", [False, True])
def test_merged_parts_are_the_whole(device, dtype, stacked):
    def in_parts(q, k, v, kv_lengths):
        results = [
            ours(q=q, k=k[:, a:b], v=v[:, a:b], kv_lengths=(kv_lengths - a).clamp(0, b - a))
            for a, b in ((0, 10), (10, 10), (10, 33))
        ]
        outputs, lses = zip(*results, strict=True)
        return merge_attention(*(map(torch.stack, (outputs, lses)) if stacked else (outputs, lses)))

    check(*make_qkv(device, dtype, (3,)), function=in_parts, kv_lengths=torch.tensor([33, 4, 0]))


def test_a_part_without_keys_may_hold_anything():
    out, lse = torch.randn(5, 2, 3), torch.randn(2, 5)
    merged = merge_attention([out, out * torch.nan], [lse, lse - torch.inf])
    torch.testing.assert_close(merged, (out, lse))
