"""Turns Transformers' mask functions into options of `attention`, once for each forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .. import _torch
from ..masks import prepare_mask


class Mask:
    """The `options` for our attention. To anything else, it is the tensor that `eager` would get.

    So a model that attends by itself, or edits its mask, computes what it does with `eager`. Once
    that `tensor` exists it may have been written to, and our attention takes it too.
    """

    ndim = 4

    def __init__(self, options: dict[str, Any], arguments: dict[str, Any]) -> None:
        self.options, self._arguments = options, arguments
        sizes = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
        self.shape, self.dtype, self.device = sizes, arguments["dtype"], arguments["device"]
        self.tensor: Tensor | None = None

    def dense(self) -> Tensor:
        if self.tensor is None:
            self.tensor = masking_utils.eager_mask(**self._arguments)
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = _torch.map_leaves(cls, cls.dense, (arguments, keywords or {}))
        return function(*arguments, **keywords)


def _as_tensor_does(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.dense(), name)(*others)


for _name in "getitem setitem len neg eq ne lt le gt ge add radd sub rsub mul rmul truediv".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _as_tensor_does(f"__{_name}__"))


def _captured(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _recognise(function: Any, found: dict[str, Any]) -> bool:
    """Whether `function` is made of known parts alone. Notes those in `found`."""
    if function is masking_utils.bidirectional_mask_function:
        return True
    if function is masking_utils.causal_mask_function:
        found["causal"] = True
        return True
    # A compiler cannot look into a closure.
    if (
        torch.compiler.is_compiling()
        or getattr(function, "__module__", "") != masking_utils.__name__
    ):
        return False
    maker, captured = function.__qualname__.partition(".")[0], _captured(function)
    if maker == "and_masks":
        return all(_recognise(each, found) for each in captured["mask_functions"])
    if maker == "remap_positions_for_packed_sequence":  # Within a document, distances stay.
        found["counts_by_document"] = True
        return _recognise(captured["mask_function"], found)
    if maker == "packed_sequence_mask_function" and "segment_ids" not in found:
        found["segment_ids"] = captured["packed_sequence_mask"]
    elif maker == "sliding_window_overlay" and "window" not in found:
        found["window"] = captured["sliding_window"] - 1, None
    elif maker == "sliding_window_bidirectional_overlay" and "window" not in found:
        found["window"] = (captured["sliding_window"],) * 2
    else:
        return False
    return True


def _known_options(
    function: Any, shift: Any, shape: tuple[int, ...], device: Any
) -> dict[str, Any] | None:
    """Query `i` stands at key `i + shift`."""
    batch, queries, keys = shape
    options: dict[str, Any] = {}
    if not _recognise(function, options):
        return None
    if options.pop("counts_by_document", False) and "segment_ids" not in options:
        return None
    if "segment_ids" in options and (isinstance(shift, Tensor) or shift != 0 or queries != keys):
        return None
    if "causal" not in options:
        is_aligned = not isinstance(shift, Tensor) and shift == keys - queries
        return options if is_aligned or "window" not in options else None
    if isinstance(shift, Tensor):  # A static cache, of which the rest is unused.
        options["kv_lengths"] = (shift + queries).expand(batch).contiguous()
    elif not 0 <= shift <= keys - queries:
        return None
    # A window's static cache gets lengths even when it is full, or that step would compile anew.
    elif shift < keys - queries or (queries == 1 and "window" in options):
        options["kv_lengths"] = torch.full((batch,), shift + queries, device=device)
    return options


def _hide_padding(options: dict[str, Any], is_token: Tensor, queries: int) -> None:
    """Lengths are faster than a mask. Like `sdpa`, it waits for the GPU to tell which it has."""
    # Lengths would also move the diagonal, unless it is the main one.
    may_use_lengths = not options.keys() & {"causal", "window"} or queries == is_token.shape[1]
    if "kv_lengths" not in options and _torch.may_wait_for(is_token):
        tests = torch.stack([is_token.all(), (is_token[:, 1:] <= is_token[:, :-1]).all()])
        is_whole, is_padded_on_the_right = tests.tolist()
        if is_whole:
            return
        if is_padded_on_the_right and may_use_lengths:
            options["kv_lengths"] = is_token.sum(1)
            return
    options["mask"] = is_token[:, None, None]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Mask | Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,
) -> Mask:
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead, for a static cache.
        return attention_mask
    arguments: dict[str, Any] = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset + 0,  # A static cache counts on in place.
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "dtype": dtype,
        "use_vmap": use_vmap,
        "device": device,
    }
    shape = batch_size, q_length, kv_length
    options = _known_options(mask_function, q_offset - kv_offset, shape, device)
    if options is None:
        visible: Any = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)
        is_reused = q_length > 1 and _torch.may_wait_for(visible)
        options = {"mask": prepare_mask(visible) if is_reused else visible}
    elif attention_mask is not None:
        is_token: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        _hide_padding(options, is_token[:, kv_offset : kv_offset + kv_length].bool(), q_length)
    return Mask(options, arguments)
