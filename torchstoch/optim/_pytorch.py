"""Every private name of PyTorch's that `optim` relies on. If a new release of PyTorch breaks one, mend it here."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

BatchNorm = _BatchNorm
PLAIN_CLASSES = frozenset([Tensor, nn.Parameter])

eager: Callable[[Any], Any] = torch._disable_dynamo
"""Keeps a method out of `torch.compile`, which would compile it again for every value of a step count."""

foreach_add: Any = torch._foreach_add
foreach_add_: Any = torch._foreach_add_
foreach_addcmul_: Any = torch._foreach_addcmul_
foreach_clamp_min: Any = torch._foreach_clamp_min
foreach_copy_: Any = torch._foreach_copy_
foreach_div_: Any = torch._foreach_div_
foreach_lerp_: Any = torch._foreach_lerp_
foreach_mul: Any = torch._foreach_mul
foreach_mul_: Any = torch._foreach_mul_
foreach_norm: Any = torch._foreach_norm
foreach_sqrt: Any = torch._foreach_sqrt
foreach_sqrt_: Any = torch._foreach_sqrt_
foreach_sub: Any = torch._foreach_sub
foreach_sub_: Any = torch._foreach_sub_

HOOK_TABLES = tuple(
    f"_optimizer_{event}_{moment}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
)


def hooks(optimizer: Optimizer, event: str, moment: str) -> Iterable[Callable[..., Any]]:
    """Return the optimizer's own hooks for "step", "state_dict" or "load_state_dict", at "pre" or "post"."""
    return getattr(optimizer, f"_optimizer_{event}_{moment}_hooks").values()


def set_up_hooks(optimizer: Optimizer) -> None:
    """Do the part of `Optimizer.__init__` that an optimizer with no groups of its own still needs."""
    vars(optimizer).update({name: OrderedDict() for name in HOOK_TABLES})
    optimizer._patch_step_function()


def is_watched(optimizer: Optimizer) -> bool:
    """Return whether any hook or profiler is waiting for the optimizer's steps."""
    has_own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    has_global_hooks = _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(has_own_hooks or has_global_hooks or torch.autograd.profiler._is_profiler_enabled)


def local_shard(tensor: Tensor) -> Tensor:
    """Return this process's part of a sharded tensor, or all of any other."""
    return tensor if type(tensor) in PLAIN_CLASSES else getattr(tensor, "_local_tensor", tensor)


def shard_offset(tensor: Any) -> tuple[int, ...]:
    """Return where this process's part of a sharded tensor begins in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def is_under_fsdp1(parameter: Tensor) -> bool:
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


def recompute_weights(module: nn.Module) -> None:
    """Run the hooks by which `prune` and `weight_norm` make a layer's weight from its parameters."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod | WeightNorm):
            hook(module, ())


def is_capturing() -> bool:
    """Return whether a CUDA graph is being recorded."""
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


def is_compiled(model: nn.Module) -> bool:
    """Return whether `model` is the shell that `torch.compile` puts around a module."""
    return hasattr(model, "_orig_mod")
