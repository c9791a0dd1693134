"""Fine-tune a deep belief net to classify MNIST, and show what pre-training gains with few labels and with all.

Pre-training sees all 60,000 images and no label. Nothing is shifted, rotated or otherwise augmented: the
regularisers, dropout and adversarial steps, know nothing of images. A small second net has labels in its top RBM, and
draws the digits that it is asked for.
"""

import time

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import torchstoch
from torchstoch import cli, datasets, plots
from torchstoch.nn import DBN
from torchstoch.training import fine_tune, fit

# Chosen on the last 10,000 training digits.
DROPOUT = {"input_dropout": 0.1, "dropout": 0.1}
LR = 1e-2
WEIGHT_DECAY = 0.03
FEW_LABELS = (100, 1000)


def first_of_each_digit(labels: Tensor, count: int) -> Tensor:
    return torch.cat([(labels == digit).nonzero()[: count // 10, 0] for digit in range(10)])


def plot_mistakes(images: Tensor, labels: Tensor, guesses: Tensor) -> Figure:
    wrong = (guesses != labels).nonzero()[:120, 0]
    figure = Figure((10, 0.75 * -(-len(wrong) // 15) + 0.5), layout="constrained")
    figure.suptitle(f"{int((guesses != labels).sum())} mistakes in {len(labels):,} test digits: truth → guess")
    for place, row in enumerate(wrong.tolist(), 1):
        axes = figure.add_subplot(-(-len(wrong) // 15), 15, place)
        axes.imshow(images[row].view(28, 28).numpy(), "gray")
        axes.set_title(f"{labels[row]} → {guesses[row]}", fontsize=8, pad=2)
        axes.set_axis_off()
    return figure


def plot_gains(errors: dict[str, dict[int, float]]) -> Figure:
    figure = Figure((5.5, 4), layout="constrained")
    axes = figure.subplots()
    for start, by_count in errors.items():
        axes.loglog(list(by_count), [100 * error for error in by_count.values()], marker="o", label=start)
    axes.set(xlabel="labelled digits", ylabel="test error (%)", title="The same net from two starts")
    axes.set_yticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.legend()
    return figure


def main() -> None:
    started = time.perf_counter()
    parser = cli.parser("mnist-classifier", __doc__)
    add = parser.add_argument
    add("--hidden", type=cli.count(1), nargs="+", default=[800, 500], help="units in each hidden layer")
    add("--epochs", type=cli.count(1), default=20, help="passes of pre-training for each layer")
    add("--fine-epochs", type=cli.count(1), default=35, help="passes over all labels; fewer labels get more")
    add("--adversarial", type=float, default=2.0, help="the longest adversarial step; 0 for none")
    add("--classifier-only", action="store_true", help="leave out the comparisons and the labelled net")
    cli.add_resume_flags(parser, resume=False)
    arguments = parser.parse_args()
    out = arguments.out
    seed = arguments.seed
    device = arguments.device
    if not arguments.adversarial >= 0:
        parser.error(f"--adversarial must be at least 0, got {arguments.adversarial}")
    cli.check_earlier_run(arguments, [])
    (images, labels) = datasets.mnist(train=True)
    (test, test_labels) = datasets.mnist(train=False)
    cli.prepare_gpu(device)

    torch.manual_seed(seed)
    dbn = DBN([784, *arguments.hidden]).to(device)
    fit(dbn, images, epochs=arguments.epochs, joint_epochs=0, seed=seed)
    torchstoch.save(dbn, out / "model.pt")

    def trained(start: str, count: int) -> tuple[nn.Module, Tensor]:
        """A classifier, and its guesses on the test digits."""
        net = dbn.classifier(10, **DROPOUT)
        for layer in net if start == "random" else []:
            getattr(layer, "reset_parameters", lambda: None)()
        rows = first_of_each_digit(labels, count) if count < len(labels) else torch.arange(count)
        epochs = round(arguments.fine_epochs * (len(labels) / count) ** 0.4)
        settings = {"lr": LR, "weight_decay": WEIGHT_DECAY, "adversarial": arguments.adversarial}
        fine_tune(net, images[rows], labels[rows], epochs=epochs, seed=seed, **settings)
        with torch.no_grad():
            return net, net(test.to(device)).argmax(1).cpu()

    def error_of(guesses: Tensor) -> float:
        return float((guesses != test_labels).double().mean())

    classifier, guesses = trained("pre-trained", len(labels))
    metrics = {"test_error": error_of(guesses), "classifier_seconds": time.perf_counter() - started, "seed": seed}
    cli.write_weights(out / "classifier.pt", classifier)
    plots.save(plot_mistakes(test, test_labels, guesses), out / "mistakes.png")
    print(f"Test error {error_of(guesses):.2%}")

    if not arguments.classifier_only:
        errors: dict[str, dict[int, float]] = {"pre-trained": {}, "random": {}}
        for count in (*FEW_LABELS, len(labels)):
            for start, by_count in errors.items():
                is_known = (start, count) == ("pre-trained", len(labels))
                by_count[count] = error_of(guesses if is_known else trained(start, count)[1])
            print(f"{count:>6} labels: " + ", ".join(f"{start} {each[count]:.2%}" for start, each in errors.items()))
        plots.save(plot_gains(errors), out / "labels.png")

        labelled = DBN([784, 200, 500], classes=10).to(device)
        wanted = torch.arange(10).repeat_interleave(20)
        fit(labelled, images, labels=labels, epochs=arguments.epochs, seed=seed)
        drawn = labelled.sample(len(wanted), 250 * arguments.epochs, label=wanted, probabilities=True)
        plots.save(plots.images(drawn, title="Samples of each digit, on request"), out / "digits.png")
        agreement = float((classifier(drawn).argmax(1).cpu() == wanted).double().mean())
        print(f"The classifier takes {agreement:.0%} of the requested digits for what was asked")
        metrics |= {"test_error_by_labels": errors, "requested_digits_recognised": agreement}
    cli.write_metrics(out, metrics | {"seconds": time.perf_counter() - started})
    print(f"The models, metrics and pictures are in {out}")


if __name__ == "__main__":
    cli.run(main)
