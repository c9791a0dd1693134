"""How rows are divided among threads."""

import numpy as np

from .compiler import inline


@inline
def block_bounds(block: int, blocks: int, rows: int) -> tuple[int, int]:
    """Return where `block` starts and stops, if `rows` rows are cut into `blocks` nearly equal blocks."""
    return np.int64(block) * rows // blocks, (np.int64(block) + 1) * rows // blocks  # type: ignore[return-value]
