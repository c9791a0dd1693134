"""Runs a function on two real gloo processes."""

import datetime

import torch
import torch.distributed as dist
import torch.multiprocessing


def _work(rank, function, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world_size=2, rank=rank)
    try:
        torch.save(function(rank, folder), folder / f"result{rank}.pt")
    finally:
        dist.destroy_process_group()


def on_two_processes(function, folder):
    """What `function(rank, folder)` returns on each. It must live in a module directly under tests/."""
    torch.multiprocessing.spawn(_work, (function, folder), nprocs=2)
    return [torch.load(folder / f"result{rank}.pt", weights_only=False) for rank in range(2)]
