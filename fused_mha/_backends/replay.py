"""A backend for eager calls that come again and again with tensors of the same layout.

Most of a call's host time goes into checks, strides and the plan. If the kernels took every tensor
as it was, the next such call only allocates its results and passes the new addresses on.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _backends, _torch
from .._problem import Gradients, Operands, Options, Upstream
from . import heads_first
from .call import Call
from .plan import _C, direction


class _Recording:
    def __init__(self, call: Call, backward: bool, results: Sequence[Any]) -> None:
        self._run = _C.Replay(call.params, direction(backward)).run
        self._workspace_bytes = call.workspace_bytes
        self._layouts = [t if t is None else (t.shape, t.stride(), t.dtype) for t in results]

    def run(self, inputs: Sequence[Tensor | None]) -> list[Any] | None:
        """The results, unless an input is aligned otherwise this time."""
        q: Any = inputs[0]
        results = [
            layout and q.new_empty_strided(layout[0], layout[1], dtype=layout[2])
            for layout in self._layouts
        ]
        size = self._workspace_bytes
        workspace = q.new_empty(size, dtype=torch.uint8) if size else None
        has_run = self._run(
            [t.data_ptr() for t in (*inputs, *results) if t is not None],
            0 if workspace is None else workspace.data_ptr(),
            _torch.current_stream(q.get_device()),
        )
        return results if has_run else None


class Replayer:
    """Serves one set of options, and operands of one layout."""

    def __init__(self, is_heads_first: bool = False) -> None:
        self.is_heads_first = is_heads_first
        self._recordings: dict[Any, _Recording] = {}

    def _recorder(self, key: Any, inputs: Sequence[Tensor | None]) -> Any:
        def record(call: Call) -> None:
            tensors = (t for t in (*inputs, *call.results) if t is not None)
            # A copy or a temporary would have another address.
            if call.params.addresses() == [t.data_ptr() for t in tensors]:
                backward, results = isinstance(key, tuple), call.results
                if self.is_heads_first:
                    results = heads_first.turned(results, 3 if backward else 1)
                self._recordings[key] = _Recording(call, backward, results)

        return record

    def forward(self, operands: Operands, options: Options) -> Sequence[Any]:
        key = options.is_training
        if (recording := self._recordings.get(key)) and (results := recording.run(operands)):
            return results
        run: Any = _backends.forward
        run = partial(heads_first.forward, run) if self.is_heads_first else run
        return run(operands, options, self._recorder(key, operands))

    def backward(
        self, upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
    ) -> Gradients:
        inputs = (*operands, *upstream[2:], *upstream[:2])
        # Hooks may have given the saved tensors other strides.
        strides = [t if t is None else t.stride() for t in inputs]
        key = (torch.are_deterministic_algorithms_enabled(), *wanted, *strides)
        if (recording := self._recordings.get(key)) and (results := recording.run(inputs)):
            return tuple(
                g if is_wanted else None for g, is_wanted in zip(results, wanted, strict=True)
            )
        run: Any = _backends.backward
        run = partial(heads_first.backward, run) if self.is_heads_first else run
        return run(upstream, operands, options, wanted, self._recorder(key, inputs))
