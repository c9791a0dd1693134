"""Every optimizer class under the real distributed wrappers and trainers."""

import pytest
import torch
from optimizer_workers import train_and_resume
from optimizers import ALL, WRAPPERS, assert_identical, loss_of, new_model, outcome, prepare, reference, train
from processes import on_two_processes

lightning = pytest.importorskip("lightning")
Accelerator = pytest.importorskip("accelerate").Accelerator
pytestmark = pytest.mark.parametrize("name", ALL)


@pytest.fixture(scope="module")
def distributed(tmp_path_factory):
    return on_two_processes(train_and_resume, tmp_path_factory.mktemp("optimizers"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_two_processes_equal_one_and_a_distributed_checkpoint_resumes_exactly(name, kind, distributed):
    for results in distributed:
        for swapped in [False, True] if name in WRAPPERS else [False]:
            unbroken, resumed = results[kind, name, swapped]
            is_undamped = (kind, name) == ("fsdp2", "DampedAdam")  # A sharded weight cannot be observed.
            torch.testing.assert_close(unbroken, reference("CenteredAdam" if is_undamped else name, 10))
            assert_identical(resumed, unbroken)


class Lit(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.net, self.calls = name, new_model(), 0

    def configure_optimizers(self):
        return ALL[self.name](self.parameters())

    def on_train_batch_start(self, *_):
        prepare(self.optimizers(use_pl_optimizer=False), self.global_step, lambda index: loss_of(self.net, index))

    def training_step(self, _):
        self.calls += 1
        return loss_of(self.net, self.global_step)

    def on_train_epoch_end(self):
        self.seen = outcome(self.net, self.optimizers())


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_trainer_fits_and_resumes(name, tmp_path):
    def fit(epochs, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, module = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet), Lit(name)
        trainer.fit(module, torch.utils.data.DataLoader(range(5)), **options)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return module

    assert fit(1).calls == (10 if name == "SVRG" else 5)
    assert_identical(fit(2, ckpt_path=tmp_path / "run.ckpt").seen, reference(name, 10))


def test_accelerate_prepares_saves_and_loads(name, tmp_path):
    def prepared(steps_before):
        accelerator, model = Accelerator(cpu=True), new_model()
        optimizer = ALL[name](model.parameters())
        train(model, optimizer, range(steps_before))
        return accelerator, *accelerator.prepare(model, optimizer)

    def run(accelerator, model, optimizer, steps):
        for index in steps:
            optimizer.train()  # Hugging Face's Trainer calls it at every step.
            prepare(optimizer.optimizer, index, lambda part: loss_of(model, part))
            optimizer.zero_grad()
            optimizer.step(lambda index=index: accelerator.backward(loss_of(model, index)))
            optimizer.eval()
            optimizer.eval()

    first, second = prepared(3), prepared(0)
    run(*first, range(3, 6))
    first[0].save_state(tmp_path)
    second[0].load_state(tmp_path)
    run(*second, range(6, 10))
    second[2].train()
    assert_identical(outcome(second[1], second[2].optimizer), reference(name, 10))
