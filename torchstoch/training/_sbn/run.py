"""The loop of a sigmoid belief net: Gibbs sweeps for each layer in turn, and then for all together."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._checks import check_count, device_memory
from ..._precision import precise_device
from ..._progress import Bar
from ..._seeds import derive_generator, derive_seed
from ..._warn import warn
from ...nn import SigmoidBeliefNet
from ...nn._belief_net import layer_stage
from .._run import Run, Saved
from .averages import MOST_RHAT, Averages
from .chain import Chain
from .conditionals import LayerDraw

_MOST_LENGTHENING = 4
_MOST_ROW_SWEEPS = 60 * 60_000  # Those of the default on 60,000 rows. Past them, the user decides whether to go on.


class GibbsConstants:
    """The numbers that no argument sets.

    Attributes:
        layer_rows: The most rows for the stages of single layers, which only find a start.
        top_bias: Where the biases of a layer's hidden units start.
        unshrunk_sweeps: The first sweeps of a layer, in which the prior would shrink new units away unused.
        records: The most records of a stage in the history.
    """

    layer_rows: int = 10_000
    top_bias: float = -2.0
    unshrunk_sweeps: int = 10
    records: int = 100


@dataclass(frozen=True)
class GibbsSettings(GibbsConstants):
    rows: int
    epochs: int
    joint_epochs: int
    most_joint_epochs: int  # To which the joint stage doubles its length while the chain drifts.
    seed: int

    @classmethod
    def choose(
        cls,
        model: SigmoidBeliefNet,
        rows: int,
        skips_layers: bool,
        seed: int,
        *,
        epochs: int | None = None,
        joint_epochs: int | None = None,
    ) -> "GibbsSettings":
        """Check what was given, and fill in the rest."""
        needed = 2 * max(low * high**2 for low, high in zip(model.sizes, model.sizes[1:], strict=False))
        if needed > device_memory(model.top_bias.device) / 4:
            raise ValueError(
                f"model has sizes {model.sizes}, whose sums of γ h hᵀ would take {needed / 1e9:,.0f} GB; "
                "use fewer hidden units, or a DBN"
            )
        sweeps = min(max(round(60 * math.sqrt(60_000 / rows)), 30), 400)
        may_go_on = epochs is None and joint_epochs is None
        epochs = (0 if skips_layers else sweeps) if epochs is None else check_count("epochs", epochs, 0)
        joint_epochs = (epochs or sweeps) if joint_epochs is None else joint_epochs
        joint_epochs = check_count("joint_epochs", joint_epochs, 0 if epochs else 1)
        most = min(_MOST_LENGTHENING * sweeps, _MOST_ROW_SWEEPS // rows) if may_go_on else joint_epochs
        return cls(rows=rows, epochs=epochs, joint_epochs=joint_epochs, most_joint_epochs=most, seed=seed)


class Gibbs(Run):
    settings_type = GibbsSettings
    unsupported = (
        *("batch_size", "gibbs_steps", "chains", "lr", "joint_lr", "weight_decay", "eta", "optimizer"),
        *("posterior_draws", "mask", "validation", "validation_mask"),
    )
    reason = "whose weights are sampled"
    model: SigmoidBeliefNet
    settings: GibbsSettings
    chain: Chain

    def _train_stage(self, name: str, saved: Saved) -> None:
        layers = {layer_stage(index): index for index in range(len(self.model.generative))}
        layer = layers.get(name)
        backend = self.backend
        sweeps = self.settings.joint_epochs if layer is None else self.settings.epochs
        seed = derive_seed(self.settings.seed, name)
        sweeps = sweeps if saved is None else saved["state"].get("sweeps", sweeps)
        sweep = 0 if saved is None else saved["steps"]
        with Bar(desc=name, total=sweeps, initial=sweep, unit="sweep", disable=not self.progress) as bar:
            if saved is None:
                self.chain = self._start(layer, seed)
                averages = Averages()
            else:
                self.chain = Chain.restore(backend, saved["state"])
                averages = Averages.restore(saved["state"], max(sweep - sweeps // 2, 1), precise_device(backend.device))
            if saved is None and self.checkpoint is not None:  # A path that cannot be written fails now.
                self._save(name, sweep, self._state(averages, sweeps))
            while sweep < sweeps and not self.is_stopped:
                sweep += 1
                kept = sweep - sweeps // 2
                averages = averages if kept > 1 else Averages()  # During the burn-in, the latest draw stands alone.
                log_prob = self._sweep(averages, seed, sweep, layer is None or sweep > self.settings.unshrunk_sweeps)
                if layer is None and kept >= sweeps / 4 and not averages.early_count:
                    averages.split(len(self.chain.weights))
                bar.update()
                is_last = sweep == sweeps
                is_recorded = is_last or sweep % math.ceil(sweeps / self.settings.records) == 0
                if (is_saved := self._is_save_due(is_last)) or is_recorded:
                    self._publish(layer, averages)
                    self.model._mark_trained(name)
                if is_recorded:
                    self._record(name, layer, sweep, log_prob, averages, bar)
                if is_last and _is_drifting(averages) and 2 * sweeps <= self.settings.most_joint_epochs:
                    sweeps = bar.total = 2 * sweeps  # All draws so far become the burn-in.
                if is_saved or (self.is_stopped and self.checkpoint is not None):
                    self._save(name, sweep, self._state(averages, sweeps))
        if _is_drifting(averages) and not self.is_stopped and backend.processes.is_leader:
            warn(
                f"the weights are still drifting after {sweeps} joint sweeps (split R-hat is {averages.rhat():.2f}), "
                "so weight_sd and bias_sd understate their errors; run more sweeps, as by calling fit again with "
                f"joint_epochs={4 * sweeps}, or use fewer hidden units if some are not in use"
            )

    def _sweep(self, averages: Averages, seed: int, sweep: int, shrink: bool) -> Tensor:
        """Add one draw of each layer's weights and rates, and then of the top's biases. Returns mean log p(v | h)."""
        self.backend.reseed(derive_seed(seed, sweep, self.backend.processes.rank))
        generator = torch.Generator(precise_device(self.backend.device)).manual_seed(derive_seed(seed, sweep))
        log_prob, rates = self.chain.sweep(generator, shrink)
        averages.add([*(each.values for each in self.chain.weights), *rates, self.chain.top_bias])
        return log_prob

    def _record(self, name: str, layer: int | None, sweep: int, log_prob: Tensor, averages: Averages, bar: Bar) -> None:
        used = sum(self.model.units_in_use()[slice(None) if layer is None else slice(layer, layer + 1)])
        score = {"log_probability_given_hidden": float(log_prob), "units_in_use": used}
        rhat = averages.rhat()
        self._add_to_history({"stage": name, "epoch": sweep} | score | ({} if rhat is None else {"rhat": rhat}))
        bar.set_postfix_str(f"log p(v | h) {float(log_prob):.1f}, {used} units in use", False)

    def _state(self, averages: Averages, sweeps: int) -> dict[str, Any]:
        return self.chain.state_dict() | averages.state_dict() | {"sweeps": sweeps}

    @torch.no_grad()
    def _start(self, layer: int | None, seed: int) -> Chain:
        backend = self.backend
        rows = self.rows
        processes = self.backend.processes
        # Grey values are drawn once, as a posterior is of fixed data.
        backend.reseed(derive_seed(seed, "start", processes.rank))
        layers = self.model._layers()
        top_bias = self.model.top_bias.detach()
        if layer is None:
            visible = backend.join([rows.draw(backend, picks) for picks in rows.chunks(rows.count)])
        else:
            picks = rows.spread(rows.count)[torch.randperm(rows.count, generator=derive_generator(seed), device="cpu")]
            picks = picks[: processes.portion(self.settings.layer_rows)]
            visible = self.chain.hidden[0] if layer else rows.draw(backend, picks)
            layers = layers[layer : layer + 1]
            top_bias = top_bias.new_full((layers[0].in_features,), self.settings.top_bias)
        weights = [LayerDraw.at(each.weight, each.bias) for each in layers]
        if not layers[0].bias.any():
            rates = backend.to_tensor(visible, layers[0].out_features).mean(0)
            processes.average(rates)
            weights[0].values[:, -1] = rates.logit(0.5 / (1 + min(self.settings.rows, self.settings.layer_rows)))
        return Chain.start(backend, visible, weights, top_bias)

    @torch.no_grad()
    def _publish(self, layer: int | None, averages: Averages) -> None:
        means = averages.means()
        if not all(mean.sum().isfinite() for mean in means):
            raise FloatingPointError("a draw of the weights was not finite; build the model with dtype=torch.float64")
        sds = averages.sds()
        layers = self.model._layers()[slice(None) if layer is None else slice(layer, layer + 1)]
        for each, mean, sd, rate in zip(layers, means, sds, means[len(layers) :], strict=False):
            for target, values in zip(
                (each.weight, each.bias, each.weight_sd, each.bias_sd, each.input_rate),
                (mean[:, :-1], mean[:, -1], sd[:, :-1], sd[:, -1], rate),
                strict=True,
            ):
                target.copy_(values.to(target.dtype))
        if layers[-1] is self.model.generative[-1]:
            self.model.top_bias.copy_(means[-1])
            self.model.top_bias_sd.copy_(sds[-1])


def _is_drifting(averages: Averages) -> bool:
    return (averages.rhat() or 1) > MOST_RHAT
