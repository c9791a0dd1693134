"""The leapfrog step and the density as one compiled function."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._seeds import private_rng
from ..._warn import warn
from .._core.kernel import State
from .._core.positions import Position, choose, like, parts
from .._core.target import NUMERICAL_ERRORS, first_line, without_validation
from .integrator import Dynamics, Phase, Point, lose
from .metric import Metric

CompiledStep = Callable[..., list[Tensor]]


class CompiledDynamics(Dynamics):
    """Takes each step by compiled code, and takes it again uncompiled if the density raised or gave NaN."""

    def __init__(self, state: State, beta: float | Tensor) -> None:
        super().__init__(state, beta)
        self._betas = beta if isinstance(beta, Tensor) else torch.full_like(state.log_prob, beta)
        self._fallback = [value.contiguous() for value in parts(state.position).values()]

    def leapfrog(self, phase: Phase, step_sizes: Tensor, metric: Metric) -> Phase:
        cache = self.state.target.compiled
        if cache is None:
            return super().leapfrog(phase, step_sizes, metric)
        moving = [phase.point.free, phase.momentum, phase.force, step_sizes, self._betas, *metric]
        arguments = [value.contiguous() for value in moving] + self._fallback
        key = (type(metric), *((value.shape, value.dtype) for value in arguments))
        if key not in cache:
            cache[key] = self._compile(arguments, phase, metric)
        if cache[key] is not None:
            try:
                free, log_prob, log_jacobian, gradient, momentum, force, faults = cache[key](*arguments)
            except NUMERICAL_ERRORS:
                pass  # The plain step finds the chains that are to blame.
            else:
                if not faults.is_cpu or faults.any():
                    self.state.target.record_faults(faults, self.space.constrain(free)[0])
                return Phase(Point(free, log_prob, log_jacobian, gradient), momentum, force)
        return super().leapfrog(phase, step_sizes, metric)

    def _compile(self, arguments: list[Tensor], phase: Phase, metric: Metric) -> CompiledStep | None:
        """Trace the step with its backward pass, compile it, and check it. If any of that fails, warn."""
        from torch import _inductor
        from torch.fx.experimental.proxy_tensor import make_fx

        def step(free: Tensor, momentum: Tensor, force: Tensor, sizes: Tensor, betas: Tensor, *rest: Tensor) -> Any:
            fallback = like(
                self.state.position, dict(zip(parts(self.state.position), rest[len(metric) :], strict=True))
            )
            traced = _TracedDynamics(replace(self.state, position=fallback), betas)
            start = Phase(phase.point._replace(free=free), momentum, force)
            end = traced.leapfrog(start, sizes, type(metric)(*rest[: len(metric)]))
            return [*end.point, end.momentum, end.force, traced.faults]

        # Steps of size 0 stay where the density is known to be sound. Copies keep equal inputs apart in the trace.
        still = [value.clone() for value in arguments]
        still[3].zero_()
        nudged = [*still[:3], arguments[3] / 16, *still[4:]]
        try:
            with without_validation(), private_rng(0, phase.momentum.device):
                graph = make_fx(step, _cpu_decompositions() if phase.momentum.is_cpu else None)(*still)
                if any(
                    torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes
                ):
                    raise ValueError("it draws random numbers")
                # Inductor is called directly, as the guards of `torch.compile` would cost as much as a small step.
                compiled = cast(CompiledStep, _inductor.compile(graph, [*still]))
                if not _agree(compiled(*nudged), step(*nudged)):
                    raise ValueError("its compiled form gives other values")
        except Exception as error:  # Tracing and compiling can fail in any way, and a compiler may be missing.
            reason = first_line(error)
            warn(f"log_prob could not be compiled ({reason}), so it runs uncompiled; pass compile=False to skip this")
            return None
        return compiled


class _StayingInPyTorch(TorchFunctionMode):
    """A trace would freeze whatever is computed outside, and in a large density too small a part to show at once."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            raise ValueError("it leaves PyTorch for NumPy or a list")
        return function(*args, **kwargs or {})


class _TracedDynamics(Dynamics):
    """The same dynamics with no branch on any value. `faults` marks the chains whose density or gradient was NaN."""

    faults: Tensor

    def _log_prob(self, position: Position) -> Tensor:
        target = self.state.target
        self._inside = target.is_inside(position)
        safe = choose(self._inside, position, self.state.position)
        with _StayingInPyTorch():
            return target.evaluate(safe)

    def _checked(self, point: Point, position: Position) -> Point:
        is_sound = point.log_prob.isfinite() & point.gradient.isfinite().all(1)
        self.faults = self._inside & ~is_sound & (point.log_prob != -math.inf)
        return lose(point, ~(self._inside & is_sound))


def _cpu_decompositions() -> dict[Any, Callable[..., Any]]:
    """Rewrites for the trace. Inductor's `log1p` on a CPU takes most of the time of a logistic or mixture density."""
    from torch._decomp import get_decompositions

    aten = torch.ops.aten
    users = [aten.log_sigmoid_forward, aten.softplus, aten.logaddexp, aten.binary_cross_entropy_with_logits]
    rewrites: dict[Any, Callable[..., Any]] = dict(get_decompositions(users))
    return rewrites | {aten.log1p.default: _log1p}


def _log1p(values: Tensor) -> Tensor:
    """log(1 + values) by the plain logarithm, with what the sum lost to rounding put back."""
    total = 1 + values
    log = total.log()
    return (log + (values - (total - 1)) / total).where(log.isfinite(), log)


def _agree(compiled: list[Tensor], plain: list[Tensor]) -> bool:
    """Whether the log-densities and the forces are equal, up to rounding, in most chains."""
    _, log_prob, _, _, _, force, _ = compiled
    _, plain_log_prob, _, _, _, plain_force, _ = plain
    same_force = (force - plain_force).norm(dim=1) <= 0.01 * plain_force.norm(dim=1) + 1e-3
    same = torch.isclose(log_prob, plain_log_prob, rtol=1e-5, atol=1e-3) & (same_force | plain_force.isnan().any(1))
    return bool(same.float().mean() >= 0.75)
