"""What each of two processes does in the tests of sharded training."""

import copy
import os
import warnings
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from optimizers import loss_of, new_model, train, weights
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.debug import CommDebugMode
from trainer_workers import OPTIMIZERS, run_lightning, run_transformers

from torchstoch.optim import AutoSGD, ExponentialAveraging, PolyakAveraging, PostHocAveraging

AVERAGERS = {
    "Polyak": lambda groups, **_: PolyakAveraging(torch.optim.Adam(groups, 0.05), eta=2),
    "bfloat16": lambda groups, **_: ExponentialAveraging(torch.optim.Adam(groups, 0.05), dtype=torch.bfloat16),
    "PostHoc": lambda groups, folder: PostHocAveraging(torch.optim.Adam(groups, 0.05), folder=folder, snapshot_every=4),
    "AutoSGD": lambda groups, **_: AutoSGD(groups),
}
STEPS = 18
LONG = 0.6  # A length that only snapshots can rebuild.


def build(name, model, folder):
    """The optimizer has two groups."""
    optimizer = AVERAGERS[name]([{"params": list(model[at].parameters())} for at in (0, 2)], folder=folder)
    if name == "PostHoc":
        optimizer.length = LONG
    return optimizer


@torch.no_grad()
def losses(model, optimizer):
    """The loss of the iterate, of the average with and without the model being passed, and of the iterate again."""
    found = [loss_of(model, 0)]
    for given in (model, None):
        with optimizer.averaged(given):
            found.append(loss_of(model, 0))
    return torch.stack([*found, loss_of(model, 0)])


def half_loss(model, index):
    return loss_of(model, index, slice(dist.get_rank(), None, 2))


def under_fsdp2(name, dtype, folder):
    def sharded(seed):
        model = new_model(seed, dtype)
        mesh = init_device_mesh("cpu", (2,))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        return model, build(name, model, folder)

    model, optimizer = sharded(0)
    train(model, optimizer, range(9), half_loss)
    with optimizer.averaged(model):
        full = StateDictOptions(full_state_dict=True, cpu_offload=True)
        saved = copy.deepcopy(get_state_dict(model, optimizer, options=full))  # Only the first process gets it.
    train(model, optimizer, range(9, STEPS), half_loss)

    twin, resumed = sharded(1)
    full = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(twin, saved[0], options=full)
    set_optimizer_state_dict(twin, resumed, saved[1], options=full)
    resumed.train()
    train(twin, resumed, range(9, STEPS), half_loss)
    result = {"losses": losses(model, optimizer), "resumed": losses(twin, resumed)}
    result["state"] = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    half_loss(model, 0).backward()
    with CommDebugMode() as collectives:
        optimizer.step()
    return result | {"collectives": collectives.get_total_counts()}


def under_fsdp1(uses_own_parameters, folder):
    model = FullyShardedDataParallel(new_model(), device_id=torch.device("cpu"), use_orig_params=uses_own_parameters)
    messages = []
    for make in AVERAGERS.values():
        try:
            make(model.parameters(), folder=folder)
        except ValueError as error:
            messages.append(str(error))
    return messages


def deepspeed_config(stage, is_half=False):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, "stage3_param_persistence_threshold": 6}
    zero |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    config |= {"bf16": {"enabled": is_half}, "gradient_clipping": 0}
    return config | ({"data_types": {"grad_accum_dtype": "fp32"}} if is_half and stage == 1 else {})


def under_deepspeed(name, stage, is_half, folder):
    import deepspeed

    def start(seed):
        model = new_model(seed)
        optimizer = build(name, model, folder)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(stage, is_half))[
            0
        ], optimizer

    def advance(engine, steps):
        for index in steps:
            engine.backward(half_loss(engine, index))
            engine.step()
            iterates[index] = weights(engine)

    iterates = {}
    engine, optimizer = start(0)
    advance(engine, range(9))
    with optimizer.averaged(engine):
        engine.save_checkpoint(folder / "checkpoint")
    advance(engine, range(9, STEPS))

    twin, resumed = start(1)
    twin.load_checkpoint(folder / "checkpoint")
    resumed.train()
    advance(twin, range(9, STEPS))
    result = {"losses": losses(engine, optimizer), "resumed": losses(twin, resumed)}
    with optimizer.averaged(engine):
        result |= {"iterates": list(iterates.values()), "average": weights(engine)}
    try:
        result["copy"] = loss_of(optimizer.averaged_module(engine.module), 0)
    except ValueError as error:
        result["copy"] = str(error)
    return result


def refused_by_deepspeed(kind, stage, folder):
    import deepspeed

    model = new_model()
    several = PolyakAveraging([torch.optim.Adam(model[at].parameters()) for at in (0, 2)])
    optimizer = several if kind == "several" else AutoSGD(model.parameters())
    config = deepspeed_config(stage)
    config["zero_optimization"]["sub_group_size"] = 10
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(half_loss(engine, 0))
    try:
        engine.step()
    except ValueError as error:
        return str(error)
    return "it stepped"


def whole_state(module):
    """The model's state on every process, however it is cut."""
    parameters = [each for each in module.parameters() if hasattr(each, "ds_id")]
    if parameters:
        from deepspeed.runtime.zero import GatheredParameters
    with GatheredParameters(parameters) if parameters else nullcontext():
        for each in module.modules():
            getattr(each, "reshard", lambda: None)()
        return dict(zip(dict(module.named_parameters()), weights(module), strict=True))


def by_lightning(kind, name, folder):
    from lightning.pytorch import strategies
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from torchstoch.lightning import AveragingCallback

    class OnCpu(strategies.DeepSpeedStrategy):
        """Lightning allows DeepSpeed only on CUDA, though DeepSpeed has no such limit."""

        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()
            self._init_deepspeed_distributed()

    def shard(module):
        fully_shard(module.layers, mesh=module.device_mesh["data_parallel"])

    def run(resume=None):
        strategy = {
            "ddp": lambda: "ddp",
            "fsdp2": lambda: strategies.ModelParallelStrategy(2, 1),
            "fsdp2, full": lambda: strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
            "zero2": lambda: OnCpu(config=deepspeed_config(2)),
            "zero3": lambda: OnCpu(config=deepspeed_config(3)),
        }[kind]()
        final = {}
        loss = (lambda module, batch: module(**batch)["loss"]) if name == "PostHoc" else None
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        reader = LambdaCallback(on_train_end=lambda _, module: final.update(whole_state(module)))
        callbacks = [AveragingCallback(choose_length=loss), saver, reader]
        options = {"devices": 2, "strategy": strategy, "plugins": [TorchElasticEnvironment()], "val_check_interval": 12}
        module = run_lightning(folder, name, callbacks, resume, shard if "fsdp2" in kind else None, **options)
        return final, module.scores[12]

    sharded = lambda parameters: PolyakAveraging(ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.1), eta=2)  # noqa: E731
    with mock.patch.dict(OPTIMIZERS, ZeroRedundancy=sharded):
        return run(), run(folder / "epoch=0.ckpt") if kind != "ddp" or name == "ZeroRedundancy" else None


def by_transformers(kind, name, folder):
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState
    from safetensors.torch import load_file

    from torchstoch.transformers import AveragingCallback

    def callbacks(trainer):
        return [AveragingCallback(choose_length=trainer if name == "PostHoc" else None)]

    def run(resume=None):
        AcceleratorState._reset_state(reset_partial_state=True)
        options = {"per_device_train_batch_size": 4, "ddp_backend": "gloo", "eval_steps": 6, "save_steps": 6}
        options["max_grad_norm"] = 0
        if kind.startswith("zero"):
            config = deepspeed_config(int(kind[-1])) | {"gradient_accumulation_steps": "auto"}
            options |= {"deepspeed": config, "use_cpu": False}
        elif kind.startswith("fsdp2"):
            state = "FULL_STATE_DICT" if "full" in kind else "SHARDED_STATE_DICT"
            options |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state}}

        def as_if_on_gpus(self, cpu=False, start=PartialState.__init__, **settings):
            """Accelerate shards only on accelerators, though neither PyTorch nor DeepSpeed has such a limit."""
            is_first = not self._shared_state
            start(self, True, **settings)
            if is_first and kind != "ddp":
                self.distributed_type = DistributedType.MULTI_GPU if "fsdp2" in kind else DistributedType.DEEPSPEED

        with mock.patch.dict(os.environ), mock.patch.object(PartialState, "__init__", as_if_on_gpus):
            trainer = run_transformers(folder, name, callbacks, resume, builds_optimizer=True, **options)
            scores = [record["eval_loss"] for record in trainer.state.log_history if "eval_loss" in record]
            final = whole_state(trainer.model)
        dist.barrier()
        if (saved := folder / "checkpoint-12" / "model.safetensors").exists():
            torch.testing.assert_close({key: load_file(saved)[key] for key in final}, final, rtol=0, atol=0)
        return final, scores[-1]

    return run(), run(folder / "checkpoint-6") if kind != "ddp" else None


FSDP2 = [(name, torch.float32) for name in AVERAGERS] + [(name, torch.bfloat16) for name in ("Polyak", "AutoSGD")]
ZERO = [("Polyak", 2, False), ("PostHoc", 3, False), ("AutoSGD", 2, False), ("AutoSGD", 3, False)]
HALF_STAGES = [0, 1]  # In bfloat16 each of these has an optimizer class of its own in DeepSpeed.
TRAINERS = [("fsdp2", "PostHoc"), ("fsdp2, full", "AutoSGD"), ("zero2", "AutoSGD"), ("zero3", "PostHoc")]
JOBS = {
    under_fsdp2: FSDP2,
    under_fsdp1: [(False,), (True,)],
    under_deepspeed: [*ZERO, *(("Polyak", stage, True) for stage in HALF_STAGES)],
    refused_by_deepspeed: [("several", 2), ("several", 3), ("AutoSGD", 3)],
    by_lightning: [("ddp", "PostHoc"), ("ddp", "AutoSGD"), ("ddp", "Polyak"), ("ddp", "ZeroRedundancy"), *TRAINERS],
    by_transformers: [("ddp", "PostHoc"), ("ddp", "AutoSGD"), *TRAINERS],
}


def run_jobs(rank, folder):
    warnings.simplefilter("ignore")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # The process group exists, so neither is used.
    import deepspeed

    # Its collectives through shared memory would first have to be compiled, and gloo's will do.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    results = {}
    for job, cases in JOBS.items():
        for case in cases:
            results[job.__name__, *case] = job(*case, folder / f"job{len(results)}")
    return results
