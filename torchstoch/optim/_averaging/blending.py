"""The update of running averages, x̄ ← x̄ + ρ (x − x̄), in a kernel where one suits and otherwise plainly.

A row has one parameter's averages and then its weights. An average in bfloat16 is rounded at random, up with the
probability that keeps its expectation, since rounding to nearest would drop every change below 1/512 of its value. The
noise is a hash of the step and the position, so it is the same in every run and on every process.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.optim.constants import FIRST_MIX, LARGEST_NAN, SECOND_MIX, STEP_MIX
from .._chunks import Chunk, by_kind, chunks
from .._fused import address_table, should_fuse, suits_numba
from .._pytorch import foreach_lerp_
from .._scalars import Scalar, vector
from .._tensors import wide_dtype
from .._triton import is_trusted, suits_triton, trial_column

Rows = Sequence[Sequence[Tensor]]
Fractions = Tensor | Sequence[float]  # ρ for each average: the same for all rows, or a column for each.


def blend(rows: Rows, fractions: Fractions, step: Scalar) -> None:
    """Blend each row's weights into its averages. `step` is a tensor if `fractions` is. Autograd must be off."""
    is_on_device = isinstance(fractions, Tensor)
    if len(fractions) == 1 and not is_on_device and all(map(_is_single_on_cpu, chain(*rows))):
        foreach_lerp_(*zip(*rows, strict=True), fractions[0])  # Sorting the rows would cost a small model as much.
        return
    for (device, *dtypes), part, own in by_kind(rows, fractions):
        variant = (len(dtypes) - 1, dtypes[0], dtypes[-1], is_on_device)
        if all(map(suits_triton, part)) and is_trusted("averages", _trial, device, *variant):
            _blend_in_triton(part, own, step.to(device) if is_on_device else step)
            continue
        # With a single average, PyTorch's own operation already reads everything once.
        if len(fractions) > 1 and not is_on_device and should_fuse(row[0] for row in part):
            part = _blend_in_numba(part, own)
        blend_plainly(part, own, step)


def _is_single_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32


def blend_plainly(rows: Rows, fractions: Fractions, step: Scalar) -> None:
    """The reference, for rows that share their dtypes and their devices."""
    if not rows:
        return
    like = rows[0][0]
    wide = wide_dtype(like)
    is_narrow = like.dtype != wide
    needs_copies = is_narrow or any(row[-1].dtype != wide or row[-1].device != like.device for row in rows)
    for chunk in chunks(rows) if needs_copies else [Chunk(slice(None), [*map(list, zip(*rows, strict=True))])]:
        *columns, weights = chunk.columns
        weights = [weight.to(like.device, wide) for weight in weights] if needs_copies else weights
        if isinstance(fractions, Tensor):
            shares = [each.unbind() for each in fractions[:, chunk.rows].to(like.device, wide)]
        else:
            shares = list(fractions)
        noises = [_noise(average, chunk.offset, step) for average in columns[0]] if is_narrow else []
        for averages, share in zip(columns, shares, strict=True):
            exact = [average.to(wide) for average in averages] if is_narrow else averages
            foreach_lerp_(exact, weights, share)
            for average, value, noise in zip(averages, exact, noises, strict=False):
                value.view(torch.int32).clamp_(max=LARGEST_NAN).add_(noise).bitwise_and_(-0x10000)
                average.copy_(value)


def _noise(like: Tensor, offset: int, step: Scalar) -> Tensor:
    """Return 16 random bits for each element of a dense tensor, by its position in memory."""
    start: Scalar
    if isinstance(step, Tensor):
        start = step.to(like.device, torch.int32) * STEP_MIX + _as_int32(offset)
    else:
        start = _as_int32(step * STEP_MIX + offset)
    bits = torch.arange(like.numel(), dtype=torch.int32, device=like.device).add_(start).mul_(FIRST_MIX)
    for mix in (SECOND_MIX, FIRST_MIX):
        bits.bitwise_xor_(bits >> 15).mul_(mix)
    return bits.bitwise_right_shift_(16).bitwise_and_(0xFFFF).as_strided(like.shape, like.stride())


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _blend_in_numba(rows: Rows, fractions: Sequence[float]) -> list[Sequence[Tensor]]:
    """Blend the rows that suit the kernel, and return the rest."""
    fused: list[Sequence[Tensor]] = []
    rest: list[Sequence[Tensor]] = []
    for row in rows:
        (fused if suits_numba(row) else rest).append(row)
    if fused:
        from ..._kernels.optim.blend import blend

        blend(address_table((row[-1], *row[:-1]) for row in fused), np.array([fractions] * len(fused), np.float32))
    return rest


def _blend_in_triton(rows: Rows, fractions: Fractions, step: Scalar) -> None:
    from ..._kernels.optim.cuda.steps import blend_rows

    blend_rows(rows, fractions, step)


def _trial(
    uses_kernel: bool,
    device: torch.device,
    count: int,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    is_on_device: bool,
) -> list[Tensor]:
    columns = [trial_column(seed, device, each) for seed, each in enumerate([dtype] * count + [weight_dtype])]
    rows = list(zip(*columns, strict=True))
    fractions: Any = [0.25, 0.75, 1.0][:count] + [0.5] * (count - 3)
    step: Scalar = 7
    if is_on_device:
        fractions = vector(fractions, device)[:, None] * vector([1, 0.5, 0, 1], device)
        step = vector([step], device)[0]
    (_blend_in_triton if uses_kernel else blend_plainly)(rows, fractions, step)
    results = [torch.cat(column) for column in columns[:-1]]
    return [*results, results[0].float().abs().sum()]  # Only a sum shows a bias in the rounding.
