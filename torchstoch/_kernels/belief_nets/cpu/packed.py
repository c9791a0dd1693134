"""The copies of a layer's weights that the kernels sample with."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...._units import Weights
from .layout import to_vector, zero_panels
from .packing import Copies, pack
from .rounded import COARSEST_QUANTUM, FINEST_QUANTUM, quantum_for
from .sparse import NEVER_ON, Floats, Projection


def as_array(tensor: Tensor) -> Floats:
    """Return `tensor` as a contiguous float32 array, which shares its memory if it is one already."""
    return np.ascontiguousarray(tensor.float().numpy(force=True))


class PackedWeights:
    """Panels and padded biases, which follow `weights` at each `refresh`.

    Attributes:
        up: The direction from the inputs to the outputs.
        down: The reverse one, which is empty unless the weights are those of an RBM.
        rounded: If it `rounds`, the panels of whole numbers. They are not used while any weight is too large for them.
    """

    up: Projection
    down: Projection
    _used: Copies | None = None

    def __init__(self, weights: Weights, rounds: bool) -> None:
        self.weights = weights
        self.rounds = rounds
        self.shape = weights.weight.shape
        self.bias = to_vector(weights.bias, NEVER_ON)
        self.input_bias = self.bias[:0] if weights.input_bias is None else to_vector(weights.input_bias, NEVER_ON)
        if rounds:
            self.rounded = self._zero_copies(torch.int16, FINEST_QUANTUM)
        self.refresh()

    def _zero_copies(self, dtype: torch.dtype, scale: float) -> Copies:
        outputs, inputs = self.shape
        up = zero_panels(outputs, inputs, dtype)
        return Copies(up, up[:0] if self.weights.input_bias is None else zero_panels(inputs, outputs, dtype), scale)

    @cached_property
    def _exact(self) -> Copies:
        return self._zero_copies(torch.float32, 1.0)

    def read_weight(self) -> Floats:
        if self.weights.weight.shape != self.shape:
            raise ValueError(f"a weight of shape {tuple(self.shape)} was resized while in use; start again")
        return as_array(self.weights.weight)

    def refresh(self, largest_weight: float | None = None) -> None:
        """A step that has written `rounded` itself gives the size of the `largest_weight`."""
        outputs, inputs = self.shape
        self.bias[:outputs] = as_array(self.weights.bias)
        if self.weights.input_bias is not None:
            self.input_bias[:inputs] = as_array(self.weights.input_bias)
        if self.rounds:
            self._suit_to(self._pack(self.rounded) if largest_weight is None else largest_weight)
        else:
            self._use_exact()

    def _suit_to(self, largest_weight: float) -> None:
        """Choose the precision, after `rounded` has been written and this weight found."""
        quantum = quantum_for(largest_weight)
        is_stale = quantum != self.rounded.scale
        if not is_stale and self._used is self.rounded:
            return
        if is_stale:
            self.rounded = self.rounded._replace(scale=quantum)
        if quantum > COARSEST_QUANTUM:
            self._use_exact()
            return
        if is_stale:
            self._pack(self.rounded)
        self._use(self.rounded)

    def _pack(self, copies: Copies) -> float:
        """Write the weights to `copies`, and return the size of the largest."""
        peaks = np.empty(len(copies.up), np.float32)
        pack(self.read_weight(), copies, peaks)
        return float(peaks.max())

    def _use_exact(self) -> None:
        self._pack(self._exact)
        self._use(self._exact)

    def _use(self, copies: Copies) -> None:
        self._used = copies
        self.up = Projection(copies.up, self.bias, copies.scale)
        self.down = Projection(copies.down, self.input_bias, copies.scale)
