"""Prove the fast paths on this machine's GPU, time them, and let backend="auto" use the best.

The verdict is kept for this card and these versions of the driver, torch, Triton and torchstoch.
"""

import sys

from .. import cli


def main() -> None:
    parser = cli.parser("check-gpu", __doc__, has_results=False)
    if not cli.check_gpu(parser.parse_args().device):
        sys.exit(1)
