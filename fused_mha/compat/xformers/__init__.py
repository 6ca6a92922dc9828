"""xFormers' `memory_efficient_attention`, with its signature and meanings."""

from . import ops

__version__ = "0.0.31+fused.mha"
"""The release whose signatures these are."""

__all__ = ["ops"]
