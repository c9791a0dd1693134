"""A second model that holds the average."""

from collections.abc import Iterable
from copy import deepcopy

from torch import Tensor, nn

from .._isolation import read_modes, set_modes
from .._pytorch import local_shard, recompute_weights
from .layers import Layers


def frozen_copy(model: nn.Module) -> nn.Module:
    # `prune` and `weight_norm` leave a result of autograd on a layer, which `deepcopy` refuses.
    results = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    memo = {id(each): each.detach().clone() for each in results if not each.is_leaf}
    copy = deepcopy(model, memo).requires_grad_(False)
    copy.eval()  # Some modules return None from this.
    return copy


def copy_into(out: nn.Module, model: nn.Module, averages: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Make `out` what the model would be with `averages` in place of those parameters, and keep its own modes."""
    if [name for name, _ in out.named_modules()] != [name for name, _ in model.named_modules()]:
        raise ValueError(_OTHER_MODEL)
    modes = read_modes(out)
    try:
        # In the model's modes, `out` takes a weight that has been merged for one.
        set_modes(dict(zip(out.modules(), read_modes(model).values(), strict=True)))
        targets = _copy_tensors(out, model)
        with Layers(out.modules(), set(out.parameters())).unmerged():
            for parameter, average in averages:
                if parameter in targets:
                    local_shard(targets[parameter]).copy_(average)
            for module in out.modules():
                recompute_weights(module)
    finally:
        set_modes(modes)


_OTHER_MODEL = "out has other parameters or buffers than model; pass an earlier result for this model"


def _copy_tensors(out: nn.Module, model: nn.Module) -> dict[Tensor, Tensor]:
    """Copy the parameters and buffers, and return the one in `out` for each of the model's."""
    sources = dict(model.named_parameters()) | dict(model.named_buffers())
    targets = dict(out.named_parameters()) | dict(out.named_buffers())
    if {name: each.shape for name, each in sources.items()} != {name: each.shape for name, each in targets.items()}:
        raise ValueError(_OTHER_MODEL)
    return {source: targets[name].copy_(source) for name, source in sources.items()}
