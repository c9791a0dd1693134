"""Model a family of proteins or RNAs, and draw its contact map, its hidden units and its samples.

Without --alignment, the family is generated, so its true contacts are known.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D
from torch import Tensor

import torchstoch
from torchstoch import alignments, analysis, cli, evaluation, plots, tables
from torchstoch.training import fit

LEAST_SEPARATION = 5
LOGOS = 6
MOST_COSINE = 0.5
CHECKED = 2000
COLORS = {"KRH": "tab:blue", "DE": "tab:red", "STNQ": "tab:green", "FWYU": "tab:orange", "CGP": "tab:purple"}


def generate(sites: int, sequences: int) -> tuple[Tensor, Tensor]:
    """Return sequences of two subfamilies, in which some pairs of sites prefer certain pairs of letters, and those."""
    letters = len(alignments.PROTEIN)
    profiles = 1.5 * torch.randn(sites, letters) + 0.7 * torch.randn(2, sites, letters)
    profiles[..., 0] -= 2  # Gaps are rare.
    fields = profiles[(torch.rand(sequences) < 0.3).long()]
    codes = torch.distributions.Categorical(logits=fields).sample()
    contacts = torch.zeros(sites, sites, dtype=torch.bool)
    for first, second in torch.randperm(sites)[: sites // 2 * 2].view(-1, 2).tolist():
        if abs(first - second) >= LEAST_SEPARATION:
            coupling = 1.2 * torch.randn(letters, letters)
            codes[:, second] = torch.distributions.Categorical(
                logits=fields[:, second] + coupling[codes[:, first]]
            ).sample()
            contacts[first, second] = contacts[second, first] = True
    return codes, contacts


def ranked_pairs(strengths: Tensor, count: int) -> Tensor:
    pairs = torch.triu_indices(len(strengths), len(strengths), LEAST_SEPARATION)
    return pairs[:, strengths[*pairs].argsort(descending=True)[:count]]


def draw_contacts(strengths: Tensor, pairs: Tensor, contacts: Tensor | None) -> Figure:
    figure = Figure((10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    extent = (0.5, len(strengths) + 0.5, len(strengths) + 0.5, 0.5)
    figure.colorbar(left.imshow(strengths.numpy(), "Greys", vmin=0, extent=extent), label="coupling")
    left.set(title="Couplings, less the average product", xlabel="site", ylabel="site")
    right.set(title=f"The {pairs.shape[1]} strongest pairs", xlabel="site", aspect="equal")
    both_ways = torch.cat([pairs, pairs.flip(0)], 1)
    if contacts is None:
        right.plot(*both_ways.numpy() + 1, "o", ms=3)
        return figure
    right.imshow(contacts.numpy(), "Greys", vmin=0, vmax=3, extent=extent)
    for is_contact, label, color in ((True, "a contact (grey)", "tab:blue"), (False, "no contact", "tab:red")):
        chosen = both_ways[:, contacts[*both_ways] == is_contact]
        right.plot(*chosen.numpy() + 1, "o", ms=3, color=color, label=label)
    right.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def draw_logo(axes: Axes, weights: Tensor, alphabet: str) -> None:
    """Stack each site's letters by their weights, the positive ones above the axis and the others below."""
    for site, column in enumerate(weights.tolist(), 1):
        heights = {True: 0.0, False: 0.0}
        for weight, letter in sorted(zip(column, alphabet, strict=True), key=lambda pair: abs(pair[0])):
            if abs(weight) > 0.05 * weights.abs().max():
                glyph = TextPath((0, 0), letter, size=1)
                box = glyph.get_extents()
                place = Affine2D().translate(-box.x0, -box.y0).scale(0.9 / box.width, abs(weight) / box.height)
                place.translate(site - 0.45, heights[weight > 0] + min(weight, 0))
                color = next((color for group, color in COLORS.items() if letter in group), "0.2")
                axes.add_patch(PathPatch(place.transform_path(glyph), linewidth=0, color=color))
                heights[weight > 0] += weight
    axes.axhline(0, color="black", linewidth=0.5)
    axes.autoscale_view()
    axes.set_xlim(0.5, len(weights) + 0.5)


def distinct_units(weights: Tensor, importance: Tensor) -> list[int]:
    """Return the most important units, without the near copies by which weight decay spreads a strong feature."""
    units: list[int] = []
    for unit in importance.argsort(descending=True).tolist():
        if (torch.cosine_similarity(weights[units], weights[unit]).abs() < MOST_COSINE).all():
            units.append(unit)
    return units[:LOGOS]


def draw_logos(weights: Tensor, importance: Tensor, alphabet: str) -> Figure:
    units = distinct_units(weights, importance)
    figure = Figure((12, 1.3 * len(units) + 0.6), layout="constrained")
    panels = figure.subplots(len(units), sharex=True, squeeze=False)[:, 0]
    for axes, unit in zip(panels, units, strict=True):
        by_site = weights[unit].view(-1, len(alphabet))
        draw_logo(axes, by_site - by_site.mean(1, keepdim=True), alphabet)
        axes.set_ylabel(f"unit {unit}")
    panels[0].set_title("The weights of the hidden units that vary most")
    panels[-1].set_xlabel("site")
    return figure


def parse_arguments() -> argparse.Namespace:
    parser = cli.parser("protein-family", __doc__)
    add = parser.add_argument
    add("--alignment", type=Path, help="a FASTA, A2M or Stockholm file")
    add("--contacts", type=Path, help="a .npy file of its true contacts, sites by sites")
    add("--sites", type=cli.count(2 * LEAST_SEPARATION), default=50, help="of the generated family")
    add("--sequences", type=cli.count(100), default=6000, help="of the generated family")
    add("--hidden", type=cli.count(1), default=100, help="hidden units")
    add("--epochs", type=cli.count(1), help="passes over the sequences; if not given, enough for about 6,000 steps")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    out = arguments.out
    torch.manual_seed(arguments.seed)
    contacts: Tensor | None
    if arguments.alignment is None:
        codes, contacts = generate(arguments.sites, arguments.sequences)
        family = alignments.Alignment([], codes, None, alignments.schema_of(arguments.sites))
    else:
        family = alignments.read(arguments.alignment)
        contacts = None if arguments.contacts is None else torch.from_numpy(np.load(arguments.contacts) != 0)
    sequences, sites = family.codes.shape
    if contacts is not None and contacts.shape != (sites, sites):
        raise ValueError(f"--contacts has shape {tuple(contacts.shape)}, but the alignment has {sites} sites")

    cli.prepare_gpu(arguments.device)
    weights = alignments.sequence_weights(family.codes, mask=family.known)
    rbm = tables.build_model(family.schema, arguments.hidden).to(arguments.device)
    fit(rbm, family.codes, mask=family.known, sample_weight=weights, epochs=arguments.epochs, seed=arguments.seed)
    torchstoch.save(rbm, out / "model.pt")

    strengths = analysis.couplings(rbm, family.codes, mask=family.known, sample_weight=weights)
    pairs = ranked_pairs(
        strengths, sites if contacts is None else min(sites, int(contacts.triu(LEAST_SEPARATION).sum()))
    )
    real = family.codes[torch.multinomial(weights, min(2 * CHECKED, max(2, round(float(weights.sum())))))]
    check = evaluation.check_samples(rbm.sample(CHECKED), real, model=rbm)
    alphabet = "".join(map(str, family.schema.columns[0].labels))
    unit_weights = rbm.get_parameter("weight").detach().cpu()
    importance = rbm(real).detach().cpu().std(0) * unit_weights.norm(dim=1)
    plots.save(draw_contacts(strengths, pairs, contacts), out / "contacts.png")
    plots.save(draw_logos(unit_weights, importance, alphabet), out / "logos.png")
    plots.save(plots.samples_against_data(check), out / "samples.png")

    precision = None if contacts is None else float(contacts[*pairs].float().mean())
    metrics = {"contact_precision": precision, "ranked_pairs": (pairs.T + 1).tolist(), "samples": check.figures()}
    cli.write_metrics(out, metrics)
    print(f"{sequences:,} sequences of {sites} sites, which weigh as much as {float(weights.sum()):,.0f}.\n{check}")
    if precision is not None:
        print(f"{precision:.0%} of the {pairs.shape[1]} strongest pairs are contacts.")
    print(f"The model, metrics and pictures are in {out}")


if __name__ == "__main__":
    cli.run(main)
