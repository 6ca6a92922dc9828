"""The attention functions of FlashAttention 2 and xFormers, for programs that import those."""

import sys

from . import flash_attn, xformers

__all__ = ["flash_attn", "install", "xformers"]


def install() -> None:
    """Makes `import flash_attn` and `import xformers.ops` find these modules, in this process.

    They take the place of installed packages too, which may have no kernels for this GPU. They
    bring no package metadata, so a library that asks for that keeps to its own attention.
    """
    prefix = f"{__name__}."
    ours = {n.removeprefix(prefix): m for n, m in sys.modules.items() if n.startswith(prefix)}
    for name in ("flash_attn", "xformers"):
        if sys.modules.get(name) not in (None, ours[name]):
            raise RuntimeError(f"{name} is already imported: call install() before that")
    sys.modules.update(ours)
