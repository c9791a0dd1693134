"""One small problem with BatchNorm under Lightning, under Transformers, and in a plain loop to compare with."""

import copy
import os
import warnings

import torch
from torch import nn

from torchstoch.optim import AutoSGD, PolyakAveraging, PostHocAveraging

_RANDOM = torch.Generator().manual_seed(0)
INPUTS = torch.randn(128, 4, generator=_RANDOM) + 1
TARGETS = INPUTS[:, :1] * INPUTS[:, 1:2] + torch.randn(128, 1, generator=_RANDOM)
TRAINING = [{"inputs": x, "labels": y} for x, y in zip(INPUTS[:96], TARGETS[:96], strict=True)]
VALIDATION = [{"inputs": x, "labels": y} for x, y in zip(INPUTS[96:], TARGETS[96:], strict=True)]
OPTIMIZERS = {
    "Polyak": lambda parameters: PolyakAveraging(torch.optim.Adam(parameters, 0.1), eta=2),
    "PostHoc": lambda parameters: PostHocAveraging(torch.optim.Adam(parameters, 0.1)),
    "AutoSGD": AutoSGD,
}


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, inputs, labels=None):
        outputs = self.layers(inputs)
        return {"loss": (outputs - labels).square().mean(), "logits": outputs}


def validation_loss(state):
    net = Net().eval()
    net.load_state_dict(state)
    return net(INPUTS[96:], TARGETS[96:])["loss"].item()


def snapshot(net):
    """Unlike `state_dict`, this sets off no hook."""
    return copy.deepcopy({name: value.detach() for name, value in [*net.named_parameters(), *net.named_buffers()]})


def assert_is_the_average(state, iterates):
    """The weights are Polyak's mean with eta=2, and the statistics are those of all training rows under them."""
    shares = torch.arange(1.0, len(iterates) + 1)
    for name, _ in Net().named_parameters():
        expected = sum(share * iterate[name] for share, iterate in zip(shares / shares.sum(), iterates, strict=True))
        torch.testing.assert_close(state[name], expected)
    torch.testing.assert_close(state["layers.1.running_mean"], state["layers.0.weight"] @ INPUTS[:96].mean(0))


def run_lightning(folder, name="Polyak", callbacks=None, resume=None, shard=None, **options):
    """Two epochs of 6 steps, each of two batches. Returns the module, which has its `iterates` and its `scores`."""
    import lightning

    from torchstoch.lightning import AveragingCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = Net(seed=int(resume is not None)).layers
            self.iterates = []
            self.scores = {}

        forward = Net.forward
        if shard:
            configure_model = shard

        def configure_optimizers(self):
            self.optimizer = OPTIMIZERS[name](self.parameters())
            self.optimizer.register_step_post_hook(lambda *_: self.iterates.append(snapshot(self)))
            return self.optimizer

        def training_step(self, batch):
            return self(**batch)["loss"]

        def validation_step(self, batch):
            self.log("loss", self(**batch)["loss"], batch_size=8, sync_dist=True)

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.scores[self.global_step] = self.trainer.callback_metrics["loss"].item()

    devices = options.get("devices", 1)
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 4, "logger": False} | options
    callbacks = [AveragingCallback()] if callbacks is None else callbacks
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        callbacks=callbacks,
        enable_checkpointing=any("Checkpoint" in type(each).__name__ for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    module = Module()
    loaders = [torch.utils.data.DataLoader(rows, 8 // devices) for rows in (TRAINING, VALIDATION)]
    trainer.fit(module, *loaders, ckpt_path=resume)
    return module


def run_transformers(folder, name="Polyak", callbacks=None, resume=None, builds_optimizer=False, **options):
    """The same. `callbacks` is a function of the trainer. Returns the trainer, which has its `iterates`."""
    import transformers

    from torchstoch.transformers import AveragingCallback

    settings = {
        "num_train_epochs": 2,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 8,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 4,
        "lr_scheduler_type": "constant",
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, report_to=[], **(settings | options))
    net = Net(seed=int(resume is not None))
    data = {"train_dataset": TRAINING, "eval_dataset": VALIDATION}
    if builds_optimizer:

        class Trainer(transformers.Trainer):
            def create_optimizer(self, model=None):
                self.optimizer = self.optimizer or OPTIMIZERS[name](self.model.parameters())
                return self.optimizer

        trainer = Trainer(net, arguments, **data)
    else:
        optimizer = OPTIMIZERS[name](net.parameters())
        trainer = transformers.Trainer(net, arguments, **data, optimizers=(optimizer, None))
        trainer.iterates = []
        optimizer.register_step_post_hook(lambda *_: trainer.iterates.append(snapshot(net)))
    for callback in [AveragingCallback()] if callbacks is None else callbacks(trainer):
        trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def run_both_on_a_process(rank, folder):
    """For each trainer: a whole run that averages, one that chooses a length, and the latter resumed."""
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from torchstoch import lightning, transformers

    warnings.simplefilter("ignore")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # The process group exists, so neither is used.

    def by_lightning(name, resume=None):
        loss = (lambda module, batch: module(**batch)["loss"]) if name == "PostHoc" else None
        saver = ModelCheckpoint(folder / f"lightning-{name}", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        callbacks = [lightning.AveragingCallback(choose_length=loss), saver]
        options = {"devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
        module = run_lightning(folder, name, callbacks, resume, **options)
        return snapshot(module), module.iterates, module.scores[12]

    def by_transformers(name, resume=None):
        def callbacks(trainer):
            return [transformers.AveragingCallback(choose_length=trainer if name == "PostHoc" else None)]

        options = {"per_device_train_batch_size": 4, "ddp_backend": "gloo"}
        trainer = run_transformers(folder / f"transformers-{name}", name, callbacks, resume, **options)
        assert trainer.args.world_size == 2
        return snapshot(trainer.model), trainer.iterates, trainer.evaluate()["eval_loss"]

    runs = {
        "lightning": (by_lightning, folder / "lightning-PostHoc" / "epoch=0.ckpt"),
        "transformers": (by_transformers, folder / "transformers-PostHoc" / "checkpoint-4"),
    }
    return {key: [run("Polyak"), run("PostHoc"), run("PostHoc", path)] for key, (run, path) in runs.items()}
