"""Numba's thread pool, beside PyTorch's and after a fork."""

import multiprocessing
import os
import sys
import threading

import numba
import torch

from .._processes import IMPORTER_PID


def _may_be_inherited() -> bool:
    """Say whether this is a worker in which the pool is running already, perhaps since before a fork."""
    try:
        numba.threading_layer()
    except ValueError:
        return False
    return multiprocessing.parent_process() is not None


def _choose_layer() -> None:
    """On macOS, Numba's OpenMP crashes beside the copy that PyTorch brings. A user's own choice stands."""
    if sys.platform == "darwin" and "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
        numba.config.THREADING_LAYER_PRIORITY = ["workqueue", "tbb", "omp"]


class Pool:
    """Numba's thread pool, kept at PyTorch's size."""

    def __init__(self) -> None:
        # Numba's workqueue aborts the process if two Python threads enter it at once.
        self.lock = threading.Lock()
        self.owner = None if _may_be_inherited() else IMPORTER_PID
        self.caller = threading.local()

    def is_usable(self) -> bool:
        """OpenMP's threads do not survive a fork, such as that of a DataLoader worker, whoever started them."""
        return os.getpid() == self.owner

    def size(self) -> int:
        wanted = torch.get_num_threads()
        size = min(wanted, numba.config.NUMBA_NUM_THREADS)
        if getattr(self.caller, "size", None) != size:
            _choose_layer()
            numba.set_num_threads(size)
            torch.set_num_threads(wanted)  # Starting Numba's pool resets the OpenMP count that they share.
            self.caller.size = size
        return size


pool = Pool()
