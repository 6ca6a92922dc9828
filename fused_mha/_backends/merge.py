"""How softmaxes over disjoint sets of keys add up to one."""

import torch
from torch import Tensor


def rounded_away(peak: Tensor, log_total: Tensor) -> Tensor:
    """What the sum of the two, a log-sum-exp, loses."""
    return peak - (peak + log_total) + log_total


def shares(lses: Tensor, residuals: Tensor | float = 0) -> tuple[Tensor, Tensor, Tensor]:
    """From the parts' `[n, ..., H, Sq]`: factors for their outputs, the LSE, and its residual."""
    peak = lses.detach().amax(0)
    sees_nothing = peak == -torch.inf
    base = peak.masked_fill(sees_nothing, 0)
    weights = (lses - base + residuals).exp()
    total = weights.sum(0).masked_fill(sees_nothing, 1)
    log_total = total.log()
    factors = (weights / total).mT.unsqueeze(-1)
    return factors, peak + log_total, rounded_away(base, log_total.detach())
