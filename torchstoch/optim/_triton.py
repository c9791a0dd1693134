"""Which tensors a Triton kernel may take, and the comparison that it must pass at its first use."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .._warn import warn
from ._chunks import is_flat
from ._pytorch import is_capturing

Trial = Callable[..., list[Tensor]]
"""Takes whether to use the kernel, a device and a variant, and returns the results on a small input."""

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A tensor of a full piece and a bit, one at an address that is not aligned, a single number, and none.
_TRIAL_SLICES = (slice(0, 8200), slice(8201, 8500), slice(8504, 8505), slice(0, 0))

_passed: set[tuple[Any, ...]] = set()
_failed: set[tuple[Trial, torch.device]] = set()


@cache
def _memory() -> str | None:
    """Return the kind of memory that the kernels can reach through an address, or None without Triton."""
    if find_spec("triton") is None:
        return None
    try:
        from .._kernels.optim.cuda.table import INTERPRETED
    except Exception as error:  # Another version of Triton can fail in any way.
        warn(f"Triton could not be loaded ({error!r}), so the optimizers take PyTorch's slower operations")
        return None
    return "cpu" if INTERPRETED else "cuda"


def suits_triton(row: Sequence[Tensor]) -> bool:
    """Return whether a kernel can take these tensors as one row of its table."""
    first = row[0]
    if not (first.is_cuda and all(each.dtype in _DTYPES and each.device == first.device for each in row)):
        return False
    return is_flat(row) and first.untyped_storage().device.type == _memory() and _can_launch()


def _can_launch() -> bool:
    return _memory() == "cuda" or not is_capturing()  # The interpreter runs on the host, where no graph can hold it.


def is_trusted(name: str, trial: Trial, device: torch.device, *variant: Hashable) -> bool:
    """Return whether this variant of a kernel builds for the device and agrees with its plain twin.

    The first call runs both. A kernel that fails gets one warning, and is not tried again in any variant.
    """
    if (trial, device) in _failed:
        return False
    if (trial, device, variant) in _passed:
        return True
    if is_capturing():  # The comparison reads from the device.
        return False
    try:
        _compare(trial, device, variant)
    except Exception as error:  # A compiler, a driver or a missing header can fail in any way.
        _failed.add((trial, device))
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        warn(f"the Triton kernel for {name} failed its check on {device}, so PyTorch's operations do its work; {cause}")
        return False
    _passed.add((trial, device, variant))
    return True


def _compare(trial: Trial, device: torch.device, variant: tuple[Hashable, ...]) -> None:
    from .._kernels.optim.cuda.table import can_write

    if not can_write(device):
        raise ValueError("its table of addresses was not written")
    for ours, plain in zip(trial(True, device, *variant), trial(False, device, *variant), strict=True):
        # The plain path rounds to half precision after each operation, and a kernel once.
        tolerance = max(1e-4, 4 * torch.finfo(plain.dtype).eps)
        scale = float(plain.abs().max()) if plain.numel() else 0
        torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance * scale)


def trial_column(seed: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return normal numbers for each row of a trial, and leave the global generators alone."""
    generator = torch.Generator("cpu").manual_seed(seed)
    length = max(each.stop for each in _TRIAL_SLICES)
    values = torch.randn(length, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
    return [values[each] for each in _TRIAL_SLICES]
