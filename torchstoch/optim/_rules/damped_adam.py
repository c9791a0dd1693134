"""The rule by which belief nets are trained."""

import math

import torch
from torch import Tensor

from ..._checks import check_count, check_number
from ..._damping import RANK, Damping
from .._base import Entry, Group
from .._scalars import Scalar
from .._shards import is_sharded
from .._tensors import wide_dtype, wide_zeros
from .centered_adam import CenteredAdam

_AXES = 32  # More are followed than are damped, for the penalty, and so that the first ones converge sooner.
_MEMORY = 256  # In rows.
_POWER_STEPS = 2
_LONG = 5.0
_SIDES = {"input": 1, "output": 0}  # With the dimension of the weight that each has.


def _shapes(units: int) -> dict[str, tuple[int, ...]]:
    return {"mean": (units,), "axes": (_AXES, units), "variances": (_AXES,), "cuts": (RANK,), "scale": (1,)}


class DampedAdam(CenteredAdam):
    """`CenteredAdam`, with the step shrunk along the principal axes of a layer's activities.

    A rule that scales each weight alone moves all the weights of a strong direction together, so its true step there
    grows with the layer's size until it is unstable. After `observe`, the normalised step D of a weight becomes
    P_out D P_in. Each P multiplies a principal axis of variance λ by min(1, λ^−½), as Shampoo's factors do (Gupta,
    Koren and Singer 2018). The first eight axes are treated singly, and all others get the ninth's factor. A bias that
    is named in `center` gets the P of its own side.

    An L2 penalty that keeps many small weights from fitting noise also wears away the few large ones that matter, so
    two kinds can be spared. A long row of W along the first few axes of the inputs stands for a cluster of the data: if
    its part along those has a length c over 5, that part keeps only (5 / c)⁴ of its penalty. Of what is left, an entry
    w keeps 1 / (1 + w² / s²), as under a Student's t prior of scale s.

    `fit` and `PCD` use this rule by default, call `observe` and `center` themselves, and fuse it with the gradient on
    the compiled back ends. The arguments are those of `CenteredAdam`, which it equals for a weight never observed.

    Example:
        >>> weight = torch.zeros(1, 100, requires_grad=True)
        >>> optimizer = DampedAdam([weight], lr=1.0)
        >>> inputs = torch.tensor([[-1.0], [1.0]]).expand(2, 100)  # One axis, with a variance of 100.
        >>> optimizer.observe(weight, inputs)
        >>> (weight @ inputs[0]).backward()
        >>> optimizer.step()
        >>> round(weight.mean().item(), 3)
        0.1
    """

    @torch.no_grad()
    def observe(
        self,
        weight: Tensor,
        inputs: Tensor,
        outputs: Tensor | None = None,
        *,
        spared_axes: int | None = None,
        spared_size: float | None = None,
    ) -> None:
        """Update the principal axes of one layer. A few hundred rows every few dozen steps are enough.

        Args:
            weight: W, of shape (outputs, inputs).
            inputs: What W multiplies, of shape (rows, inputs).
            outputs: For an RBM, which is damped on both sides, its hidden states for those rows.
            spared_axes: How many of the inputs' first axes the penalty may spare; at most 32 count.
            spared_size: s, the size of an entry that keeps half its penalty. With neither of these two, what is
                spared stays as it was, which at first is nothing.
        """
        if not any(weight is each for each in self._parameters()):
            raise ValueError("weight is not among this optimizer's parameters; pass the layer's own weight")
        if is_sharded(weight):
            raise ValueError("weight is sharded, and damping needs all of it; keep this layer whole, as DDP does")
        count = 0 if spared_axes is None else check_count("spared_axes", spared_axes, 0)
        size = math.inf if spared_size is None else check_number("spared_size", spared_size, above=0)
        given = {side: rows for side, rows in (("input", inputs), ("output", outputs)) if rows is not None}
        for side, rows in given.items():
            if weight.ndim != 2 or not len(inputs) or rows.shape != (len(inputs), weight.shape[_SIDES[side]]):
                raise ValueError(
                    f"{side}s has shape {tuple(rows.shape)} for a weight of shape {tuple(weight.shape)}; give one "
                    "example a row, with an input for each column of the weight and an output for each of its rows"
                )
        state = self._observations(weight)
        share = len(inputs) / (len(inputs) + min(state["observed"], _MEMORY))
        state["observed"] += len(inputs)
        with torch.autocast(weight.device.type, enabled=False):
            for side, rows in given.items():
                _follow(state, side, rows.to(state["anchor"]), share)
            if spared_axes is not None or spared_size is not None:
                _spare(state["anchor"], weight.to(state["anchor"]), state["input_axes"][:count], size)

    def _spare_all(self, weight: Tensor) -> None:
        """Let the penalty draw `weight` toward its present value, and not toward 0."""
        self._observations(weight)["anchor"].copy_(weight.detach())

    def _observations(self, weight: Tensor) -> Entry:
        """Return the state of `weight`, with room for what is observed. That changes in place from then on."""
        state = self.state[weight]
        if "observed" not in state:
            state["observed"] = 0
            state["anchor"] = wide_zeros(weight)
            for side, dimension in _SIDES.items():
                for name, shape in _shapes(weight.shape[dimension]).items():
                    state[f"{side}_{name}"] = weight.new_full(shape, float(name == "scale"), dtype=wide_dtype(weight))
        return state

    def _damping(self, weight: Tensor, side: str) -> Damping:
        state = self._observations(weight)
        return Damping(state[f"{side}_axes"][:RANK], state[f"{side}_cuts"], state[f"{side}_scale"])

    def _is_observed(self, weight: Tensor) -> bool:
        return self.state.get(weight, {}).get("observed", 0) > 0

    def _count_step(self, parameter: Tensor, group: Group) -> Scalar:
        """A distributed checkpoint loads only the keys that a new optimizer has after one step."""
        if parameter.ndim == 2 and not parameter.is_complex() and not is_sharded(parameter):
            self._observations(parameter)
        return super()._count_step(parameter, group)

    def _penalised(self, weight: Tensor) -> Tensor:
        return weight - self.state[weight]["anchor"] if self._is_observed(weight) else weight

    def _precondition_(self, direction: Tensor, weight: Tensor, side: str) -> None:
        if self._is_observed(weight):
            self._damping(weight, side).apply_(direction)

    def _copy_entry(self, entry: Entry, parameter: Tensor, device: torch.device | None = None) -> Entry:
        """Axes have shapes of their own. `anchor` is among the rest, and shows whether they fit the weight."""
        own = {key: value for key, value in entry.items() if key.split("_")[0] in _SIDES}
        rest = super()._copy_entry({key: value for key, value in entry.items() if key not in own}, parameter, device)
        return rest | {key: value.to(device or parameter.device, copy=True) for key, value in own.items()}


def _spare(anchor: Tensor, weight: Tensor, axes: Tensor, size: float) -> None:
    """Set `anchor`, toward which the penalty draws, to the part of `weight` that is spared."""
    along = weight @ axes.T
    spared = 1 - (along.norm(dim=1, keepdim=True) / _LONG).clamp(min=1) ** -4
    rest = torch.addmm(weight, along * spared, axes, alpha=-1)
    torch.addcdiv(weight, rest, torch.addcmul(rest.new_ones(()), rest, rest, value=size**-2), value=-1, out=anchor)


def _follow(state: Entry, side: str, rows: Tensor, share: float) -> None:
    """Take steps of subspace iteration on (1 − share) × the old covariance + share × that of `rows`.

    Nothing here reads from the device.
    """
    mean, all_axes, all_variances, cuts, scale = (state[f"{side}_{name}"] for name in _shapes(0))
    deviations = rows - mean.lerp_(rows.mean(0), share)
    count = min(_AXES, len(mean))
    old_axes = all_axes[:count]
    old_variances = all_variances[:count]
    axes = old_axes
    if share == 1:
        start = torch.randn(old_axes.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        axes = start.to(rows) @ deviations.T @ deviations
    for _ in range(_POWER_STEPS):
        remembered = (axes @ old_axes.T * old_variances) @ old_axes
        product = torch.addmm(remembered, axes @ deviations.T, deviations, beta=1 - share, alpha=share / len(rows))
        basis, triangle = torch.linalg.qr(product.T)
        axes = basis.T
    old_axes.copy_(axes)
    torch.abs(triangle.diagonal(), out=old_variances)

    factors = all_variances.clamp(min=1).rsqrt()
    torch.amin(factors[RANK:], 0, keepdim=True, out=scale)
    torch.clamp(1 - factors[:RANK] / scale, min=0, out=cuts)
