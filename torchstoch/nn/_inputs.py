"""What the models' methods do with a batch before they use it."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._checks import check_room, has_values
from .._data.rows import as_table, as_tensor
from .._data.sparse import take_sparse_rows, to_csr
from .._units import Units

_SLACK = 1e-3  # For rounding in an earlier layer, and for finite differences.
_PIECE_ENTRIES = 2**21

Method = TypeVar("Method", bound=Callable[..., Tensor])


def _as_batch(values: Any, name: str) -> Tensor:
    return as_table(values, name) if hasattr(values, "tocoo") else as_tensor(values, name)


def sparse_in_pieces(method: Method) -> Method:
    """Decorate a model's method that treats each row of `visible` alone, so that sparse rows are never all dense."""

    @wraps(method)
    def in_pieces(model: Any, visible: Any, *arguments: Any, **options: Any) -> Tensor:
        def apply(rows: Any) -> Tensor:
            return method(model, rows, *arguments, **options)

        if not (hasattr(visible, "tocoo") or (isinstance(visible, Tensor) and visible.layout != torch.strided)):
            return apply(visible)
        table = _as_batch(visible, "visible")
        if table.shape[1:] != (model.n_visible,) or table.dense_dim() or table.numel() <= _PIECE_ENTRIES:
            return apply(table)
        table = to_csr(table.to(model._like.device, model._like.dtype))
        longest_row = int(table.crow_indices().diff().max())
        pieces = torch.arange(len(table), device=table.device).split(max(1, _PIECE_ENTRIES // model.n_visible))
        return torch.cat([_apply_to_rows(apply, table, picks, longest_row) for picks in pieces])

    return cast(Method, in_pieces)


def _apply_to_rows(apply: Callable[[Tensor], Tensor], table: Tensor, picks: Tensor, longest_row: int) -> Tensor:
    """Autograd would keep every dense piece for the backward pass, so it is told to make them again."""
    rows = take_sparse_rows(table, picks, longest_row)
    place = (rows.data_ptr(), rows.shape, rows.stride())

    def pack(saved: Tensor) -> Tensor | None:
        is_rows = saved.layout == torch.strided and (saved.data_ptr(), saved.shape, saved.stride()) == place
        return None if is_rows else saved.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return take_sparse_rows(table.detach(), picks, longest_row) if packed is None else packed

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return apply(rows)


def as_units(values: Any, units: int, like: Tensor, name: str) -> Tensor:
    """Return `values` with shape (..., units), on the device and in the dtype of `like`. Images are flattened."""
    values = _as_batch(values, name)
    if values.layout != torch.strided:
        size = values.numel() * like.element_size()
        check_room(
            f"{name} of shape {tuple(values.shape)}, made dense,", size, like.device, "pass fewer rows at a time"
        )
        values = values.to_dense()
    if values.ndim == 0 or values.shape[-1] != units:
        # An oblong matrix is far likelier a batch of the wrong width than one image.
        first = int(values.ndim == 2 and values.shape[0] != values.shape[1])
        starts = [axis for axis in range(first, values.ndim) if math.prod(values.shape[axis:]) == units]
        if not starts:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)} but the layer has {units} units; "
                f"its last dimensions must hold {units} values"
            )
        # A leading dimension is the batch, even when it has size 1; a channel of size 1 is not.
        values = values.flatten(next((axis for axis in starts if axis > 0), 0))
    return values.to(like.device, like.dtype)


def as_values(values: Any, units: Units, columns: int, like: Tensor, name: str, may_stall: bool = False) -> Tensor:
    """Do as `as_units` does, and check discrete values wherever that neither stalls a device nor breaks a trace."""
    values = as_units(values, columns, like, name)
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if units.is_bounded and not is_traced and (values.is_cpu or (may_stall and has_values(values))):
        units.check(values, name, _SLACK)
    return values
