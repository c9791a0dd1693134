"""Adam in centered coordinates."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base import Group, Rule
from .._scalars import Scalar, maximum, next_count
from .._tensors import add_scaled_, as_real, dense_gradient, wide_dtype, wide_zeros


class _Center(NamedTuple):
    """One side of a layer: the `bias` of its units, and the `offset` of the units on the other side."""

    bias: Tensor
    offset: Tensor


class CenteredAdam(Rule):
    """Adam without momentum, which can step a layer as if its inputs had no mean.

    With g the gradient, the step is −lr · g / √(mean of g² + eps²). The mean is exponential and corrected for its
    start, as in Adam. After `center`, it is taken in centered coordinates (Melchior, Fischer and Wiskott 2016), where a
    change of the weights no longer shifts the mean fields. `fit` and `PCD` center it themselves, and fuse it with the
    gradient on the compiled back ends. Their default is its subclass `DampedAdam`, which is stable in wide layers too.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate, which is about the largest step of a weight.
        beta: The decay of the mean square.
        eps: Gradients below this size take steps in proportion. With Adam's far smaller value, the weights of rarely
            active units drift at full speed, and can form a mode that no chain visits and that outweighs the data.
        weight_decay: The L2 penalty on matrices. Biases have none.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = CenteredAdam([weight], lr=0.5, eps=1e-9)
        >>> (weight @ torch.tensor([100.0, -0.01])).backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [-0.5, 0.5]
    """

    _limits: ClassVar = {
        "lr": {"at_least": 0},
        "beta": {"at_least": 0, "below": 1},
        "eps": {"above": 0},
        "weight_decay": {"at_least": 0},
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.016,
        *,
        beta: float = 0.999,
        eps: float = 3e-3,
        weight_decay: float = 0,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        super().__init__(params, {"lr": lr, "beta": beta, "eps": eps, "weight_decay": weight_decay})

    @property
    def _centers(self) -> dict[Tensor, tuple[_Center, _Center | None]]:
        """What `center` has said for the next step, by weight. Copies and pickles leave it behind."""
        return vars(self).setdefault("_pending_centers", {})

    @property
    def _layers(self) -> dict[Tensor, tuple[Tensor, str]]:
        """Likewise by bias: its weight, and the side of that on which it lies."""
        return vars(self).setdefault("_pending_layers", {})

    def center(
        self,
        weight: Tensor,
        bias: Tensor,
        input_offset: Tensor,
        input_bias: Tensor | None = None,
        output_offset: Tensor | None = None,
    ) -> None:
        """Take the next step of one layer in the coordinates where its fields are W (x − μ) + b.

        The parameters stay in their usual form, so each bias takes up what the change of W does at the offset.

        Args:
            weight: W, of shape (outputs, inputs).
            bias: The biases of the outputs.
            input_offset: μ, a running mean of the inputs.
            input_bias: For an RBM, which is centered on both sides, the biases of its visible units.
            output_offset: With `input_bias`, a running mean of the hidden units.
        """
        if (input_bias is None) != (output_offset is None):
            raise ValueError("input_bias and output_offset go together; give both or neither")
        sides = [(bias, input_offset), *([] if input_bias is None else [(output_offset, input_bias)])]
        if any(each is None or other is None or (*each.shape, *other.shape) != weight.shape for each, other in sides):
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}, so bias and output_offset need an entry for each of its "
                "rows, and input_offset and input_bias one for each of its columns"
            )
        inputs = None if input_bias is None or output_offset is None else _Center(input_bias, output_offset)
        self._centers[weight] = (_Center(bias, input_offset), inputs)
        self._layers[bias] = (weight, "output")
        if input_bias is not None:
            self._layers[input_bias] = (weight, "input")

    def _penalised(self, weight: Tensor) -> Tensor:
        """Return the part of `weight` that decays."""
        return weight

    def _precondition_(self, direction: Tensor, weight: Tensor, side: str) -> None:
        """Let a subclass change the normalised step, whose last dimension is the "input" or "output" of `weight`."""

    def _count_step(self, parameter: Tensor, group: Group) -> Scalar:
        """Count a step of `parameter`, and return the weight of its new squared gradient in the mean."""
        state = self.state[parameter]
        if "square" not in state:
            state["step"] = self._new_count("step", 0, parameter.device)
            state["square"] = wide_zeros(parameter)
        state["step"] += next_count(state["step"], self._learning_rate(group)) - state["step"]
        # A fused kernel also runs a step that is not counted, and must not divide by an empty mean.
        return (1 - group["beta"]) / (1 - group["beta"] ** maximum(state["step"], 1))

    def _update(self, group: Group) -> None:
        lr = self._learning_rate(group)
        for parameter in group["params"]:
            outputs, inputs = self._centers.pop(parameter, (None, None))
            layer = self._layers.pop(parameter, None)
            if parameter.grad is None:
                continue
            square_weight = self._count_step(parameter, group)
            state = self.state[parameter]
            if not (self.capturable or state["step"]):  # A graph cannot skip an uncounted step.
                continue
            gradient = dense_gradient(parameter).to(wide_dtype(parameter), copy=True)
            if group["weight_decay"] and parameter.ndim > 1:
                gradient.add_(self._penalised(parameter), alpha=group["weight_decay"])
            sides = [(outputs, gradient), (inputs, gradient.T if inputs else gradient)]
            centered = [(side, view) for side, view in sides if side is not None and side.bias.grad is not None]
            for side, view in centered:
                view.addr_(dense_gradient(side.bias).to(view), side.offset.to(view), alpha=-1)

            real_gradient = as_real(gradient)
            if isinstance(square_weight, Tensor):
                square_weight = square_weight.to(real_gradient.dtype)
            square = as_real(state["square"]).lerp_(real_gradient.square().add_(group["eps"] ** 2), square_weight)
            # From here on, `gradient` and its views hold the change over −lr.
            real_gradient.div_(square.sqrt())
            if layer is not None:
                self._precondition_(gradient, *layer)
            elif parameter.ndim == 2:
                self._precondition_(gradient, parameter, "input")
                self._precondition_(gradient.T, parameter, "output")
            add_scaled_(parameter, gradient, -lr)
            for side, view in centered:
                add_scaled_(side.bias, torch.mv(view, side.offset.to(view), out=view.new_empty(len(view))), lr)
