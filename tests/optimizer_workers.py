"""What each of two processes does in the distributed tests of the optimizers."""

from contextlib import nullcontext

import torch.distributed.checkpoint as dcp
from optimizers import ALL, WRAPPERS, loss_of, new_model, outcome, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def train_and_resume(rank, folder):
    mesh, results = init_device_mesh("cpu", (2,)), {}
    wrappings = {"ddp": DistributedDataParallel, "fsdp2": lambda model: fully_shard(model, mesh=mesh)}

    def half_loss(model, index):
        return loss_of(model, index, slice(rank, None, 2))

    def checkpoint(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    for kind, wrap in wrappings.items():
        for name, make in ALL.items():
            for swapped in [False, True] if name in WRAPPERS else [False]:
                model, path = wrap(new_model()), folder / f"{kind}-{name}-{swapped}"
                optimizer = make(model.parameters())
                train(model, optimizer, range(6), half_loss)
                with optimizer.averaged(model) if swapped else nullcontext():
                    dcp.save(checkpoint(model, optimizer), checkpoint_id=path)
                    if swapped:
                        loss_of(model, 0)  # FSDP2 keeps the weights that a forward pass gathered.
                train(model, optimizer, range(6, 10), half_loss)

                resumed_model = wrap(new_model(seed=1))
                resumed = make(resumed_model.parameters())
                dcp.load(saved := checkpoint(resumed_model, resumed), checkpoint_id=path)
                set_state_dict(
                    resumed_model, resumed, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
                )
                if swapped:
                    resumed.train()
                train(resumed_model, resumed, range(6, 10), half_loss)
                results[kind, name, swapped] = outcome(model, optimizer), outcome(resumed_model, resumed)
    return results
