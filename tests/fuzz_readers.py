"""Feeds damaged files to the readers, which must read each or refuse it with a ValueError of one line.

`python tests/fuzz_readers.py SECONDS [SEED]` runs it. It is no part of the test suite.
"""

import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from torchstoch import alignments, tables
from torchstoch._data.columns.cells import Options
from torchstoch._data.columns.filling import spelled_like
from torchstoch._data.reading.alignments import AlignmentFile
from torchstoch._data.reading.tables import TableFile

STOCKHOLM = b"# STOCKHOLM 1.0\n#=GF ID x\na MK..V\nb MRggV\n#=GC RF xx..x\n\na .LE\nb ALX\n#=GC RF xxx\n//\n"
TIMES = b"a\tb\tc\n" + b"".join(
    b"%d/08/2019 9:%d PM\t1%d:30\t%d days 01:00:00\n" % (n, n, n % 9, n) for n in range(10, 31)
)
PIECES = [
    *(bytes([byte]) for byte in b",;\t|\"' \r\n\0.-+:/>#*=%$(eE0919xX\xff"),
    *(word.encode() for word in ("\ufeff", "−", "٣", "NA", "1e400", "1e-320", "9" * 400, "//\n", "sep=;\n", "9999")),
]


def damaged(contents, rng):
    contents = bytearray(contents[: rng.choice([200, 1000, 3000])].rpartition(b"\n")[0] + b"\n")
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(len(contents) + 1)
        if rng.random() < 0.15:
            contents = contents.replace(contents[start : start + 1] or b"1", rng.choice(PIECES))
        else:
            contents[start : start + rng.choice([0, 0, 1, 5])] = rng.choice([b"", *PIECES])
    return bytes(contents)


def read_and_copy(path):
    """A file that is read must also be copied with one cell changed, and then be read with just that change."""
    copy = path.with_stem("copy")
    if alignments.is_alignment(path):
        codes = alignments.read(path).codes
        AlignmentFile.read(path).copy(copy, {0: {0: "A"}})
        assert (AlignmentFile.read(copy).aligned()[1:] == AlignmentFile.read(path).aligned()[1:]) or len(codes) < 2
        return
    file = TableFile.read(path, Options(), None, None)
    schema = tables.infer_schema(file.frame, drop=[name for name in ("id", "phone") if name in file.frame])
    values, known = schema.encode(file.frame)
    assert schema._log_densities_in_bins(file.frame, "data", known).isfinite().all()
    str(schema), schema.decode(values.nan_to_num())
    for column, cells in schema._cells(file.frame, "data"):
        spelled_like(cells, column, np.zeros(1) if column.bins is None else column.bins.typical_values())
    line = int(file.frame.index[-1])
    file.text.copy(copy, {line: {file.places[-1]: "new"}})
    for old, new in zip(file.text.records(), replace(file.text, path=copy).records(), strict=True):
        cells = [cell.lstrip("'") for cell in old.cells] or [""] * (old.line == line)
        if old.line == line:
            cells[file.places[-1]] = "new"
        assert [cell.lstrip("'") for cell in new.cells] == cells


def main(seconds, seed=0):
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)
    seeds = [(path.suffix, path.read_bytes()) for path in sorted(Path(__file__).parent.glob("fixtures/cases/*"))]
    seeds += [(".sto", STOCKHOLM), (".tsv", TIMES)] * 3
    rng = random.Random(seed)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        while time.process_time() < seconds:
            suffix, contents = rng.choice(seeds)
            (path := Path(folder, f"file{suffix}")).write_bytes(contents := damaged(contents, rng))
            try:
                read_and_copy(path)
                outcomes["read"] += 1
            except Exception as error:
                is_named = any(name in str(error) for name in (path.name, "data"))
                if isinstance(error, ValueError) and is_named and "\n" not in str(error):
                    outcomes["refused"] += 1
                    continue
                where = traceback.extract_tb(error.__traceback__)[-1]
                outcomes[fault := f"{type(error).__name__} at {Path(where.filename).name}:{where.lineno}"] += 1
                if outcomes[fault] == 1:
                    print(f"{traceback.format_exc(-3)}on {contents!r:.300}\n")
    print(dict(outcomes))
    return len(outcomes.keys() - {"read", "refused"})


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
