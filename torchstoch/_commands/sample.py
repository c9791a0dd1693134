"""Draw new rows or sequences from a saved model, in the labels of the file that it was trained on."""

import torch

from .. import alignments, cli, tables
from ..serialization import load

PIECE = 10_000
MOST_CELLS = 10**8


def main() -> None:
    parser = cli.parser("sample", __doc__)
    parser.add_argument("model", help="a model.pt, as train writes it")
    parser.add_argument("--count", type=cli.count(1), default=1000, help="how many to draw")
    cli.share_out(parser)
    arguments = parser.parse_args()
    model = load(arguments.model, device=arguments.device)
    schema = tables.schema_of(model)
    if arguments.count * len(schema.columns) > MOST_CELLS:
        raise ValueError(f"--count {arguments.count} is over the limit of {MOST_CELLS:,} cells; draw them in parts")

    torch.manual_seed(arguments.seed)
    counts = [min(PIECE, arguments.count - done) for done in range(0, arguments.count, PIECE)]
    samples = torch.cat([model.sample(count).cpu() for count in counts])
    path = arguments.out / ("samples.fasta" if schema.is_alignment else "samples.csv")
    if schema.is_alignment:
        alignments.write(path, samples, schema, [f"sample_{number + 1}" for number in range(len(samples))])
    else:
        tables.write(schema.decode(samples), path)
    print(f"{len(samples):,} samples are in {path}")
