"""The callbacks under the real trainers, against averages of the recorded iterates."""

import contextlib
import copy

import pytest
import torch
from optimizers import assert_identical
from processes import on_two_processes
from torch.utils.data import DataLoader
from trainer_workers import (
    OPTIMIZERS,
    TRAINING,
    Net,
    assert_is_the_average,
    run_both_on_a_process,
    run_lightning,
    run_transformers,
    snapshot,
    validation_loss,
)

from torchstoch.optim._trainers.loaders import take_batches

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from torchstoch.lightning import AveragingCallback as ForLightning  # noqa: E402
from torchstoch.transformers import AveragingCallback as ForTransformers  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*(BatchNorm|swapped in)")


def lightning_weights(path):
    return torch.load(path)["state_dict"]


def transformers_weights(folder, step):
    return load_file(folder / f"checkpoint-{step}" / "model.safetensors")


def scores_of(trainer):
    return {record["step"]: record["eval_loss"] for record in trainer.state.log_history if "eval_loss" in record}


def module_loss(module, batch):
    return module(**batch)["loss"]


@pytest.mark.parametrize("weights_only", [False, True])
def test_lightning_scores_saves_and_ends_on_the_average(weights_only, tmp_path):
    periodic = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1, save_weights_only=weights_only)
    best = ModelCheckpoint(tmp_path, "best", monitor="loss", save_weights_only=weights_only)
    module = run_lightning(tmp_path, callbacks=[periodic, ForLightning(), best], val_check_interval=3)
    for step in (5, 10):
        assert_is_the_average(lightning_weights(tmp_path / f"step={step}.ckpt"), module.iterates[:step])
    assert_is_the_average(module.state_dict(), module.iterates)
    assert module.scores[12] == pytest.approx(validation_loss(module.state_dict()))
    assert validation_loss(lightning_weights(best.best_model_path)) == pytest.approx(min(module.scores.values()))
    assert_identical(module.iterates, run_lightning(tmp_path, callbacks=[]).iterates)
    assert "save_checkpoint" not in vars(module.trainer)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lightning_resumes_exactly(name, tmp_path):
    def run(resume=None):
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        averaging = ForLightning(choose_length=module_loss if name == "PostHoc" else None)
        return run_lightning(tmp_path, name, [averaging, saver], resume)

    whole = run()
    resumed = run(tmp_path / "epoch=0.ckpt")
    assert len(resumed.iterates) == 6
    assert_identical(resumed.state_dict(), whole.state_dict())
    assert resumed.scores[8] == whole.scores[8]


def test_lightning_keeps_the_average_after_ctrl_c_and_leaves_frozen_statistics(tmp_path):
    def interrupt(trainer, module, *_):
        module.layers[1].eval()
        if trainer.global_step == 5:
            raise KeyboardInterrupt

    modules = []
    hooks = LambdaCallback(on_train_batch_start=interrupt, on_fit_start=lambda _, module: modules.append(module))
    with pytest.raises(SystemExit):
        run_lightning(tmp_path, callbacks=[ForLightning(), hooks])
    layers = modules[0].layers
    mean = sum(step * each["layers.3.bias"] for step, each in enumerate(modules[0].iterates, 1)) / 15
    torch.testing.assert_close(layers[3].bias.detach(), mean)
    assert not layers[1].running_mean.any()


def test_transformers_scores_saves_and_ends_on_the_average(tmp_path):
    trainer = run_transformers(tmp_path, eval_steps=5)
    for step in (4, 8, 12):
        assert_is_the_average(transformers_weights(tmp_path, step), trainer.iterates[:step])
    assert_is_the_average(trainer.model.state_dict(), trainer.iterates)
    alone = run_transformers(tmp_path / "alone", callbacks=lambda _: [], eval_strategy="no")
    assert_identical(trainer.iterates, alone.iterates)
    saved_at_5 = run_transformers(tmp_path / "five", eval_strategy="no", save_steps=5)
    assert scores_of(trainer)[5] == pytest.approx(validation_loss(transformers_weights(tmp_path / "five", 5)))
    assert_is_the_average(saved_at_5.model.state_dict(), trainer.iterates)


def test_transformers_ends_on_the_best_model_and_keeps_it(tmp_path):
    options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = run_transformers(tmp_path, eval_steps=2, save_steps=2, **options)
    step, score = max(scores_of(trainer).items(), key=lambda item: item[1])
    assert step < 12
    assert trainer.evaluate()["eval_loss"] == score
    assert_is_the_average(trainer.model.state_dict(), trainer.iterates[:step])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_transformers_resumes_exactly(name, tmp_path):
    def callbacks(trainer):
        return [ForTransformers(choose_length=trainer if name == "PostHoc" else None)]

    whole = run_transformers(tmp_path, name, callbacks)
    resumed = run_transformers(tmp_path, name, callbacks, tmp_path / "checkpoint-4")
    assert len(resumed.iterates) == 8
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    assert scores_of(resumed) == scores_of(whole)


def test_transformers_saves_the_average_when_a_later_callback_asks(tmp_path):
    class SaveAtSeven(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            control.should_save = state.global_step == 7
            copy.deepcopy(model).state_dict()

    trainer = run_transformers(tmp_path, callbacks=lambda _: [ForTransformers(), SaveAtSeven()])
    assert_is_the_average(transformers_weights(tmp_path, 7), trainer.iterates[:7])


@pytest.mark.parametrize("request_of_other", ["should_evaluate", "should_save"])
def test_transformers_ends_on_a_fresh_average_when_a_later_callback_stops_it(request_of_other, tmp_path):
    class StopAtSeven(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7:
                control.should_training_stop = True
                setattr(control, request_of_other, True)

    trainer = run_transformers(tmp_path, callbacks=lambda _: [ForTransformers(), StopAtSeven()])
    assert len(trainer.iterates) == 7
    if request_of_other == "should_evaluate":
        assert scores_of(trainer)[7] == pytest.approx(validation_loss(trainer.model.state_dict()))
    assert_is_the_average(trainer.model.state_dict(), trainer.iterates)


def test_lightning_saves_the_average_though_a_hook_swaps_it_out_after_validation(tmp_path):
    swap_out = LambdaCallback(on_validation_end=lambda _, module: module.optimizer.train())
    saver = ModelCheckpoint(tmp_path, "best", monitor="loss", save_weights_only=True)
    module = run_lightning(tmp_path, callbacks=[ForLightning(), swap_out, saver])
    assert validation_loss(lightning_weights(saver.best_model_path)) == pytest.approx(min(module.scores.values()))
    assert_is_the_average(module.state_dict(), module.iterates)


class Autoencoder(lightning.LightningModule):
    def __init__(self, prepare, decodes):
        super().__init__()
        self.encoder, self.decoder = Net().layers[:3], torch.nn.BatchNorm1d(8)
        self.prepare = prepare
        self.decodes = decodes

    def forward(self, inputs):
        return self.encoder(inputs)

    def training_step(self, batch):
        code = self(self.prepare(batch["inputs"]))
        return (self.decoder(code) if self.decodes else code).square().mean()

    def configure_optimizers(self):
        return OPTIMIZERS["Polyak"](self.parameters())


@pytest.mark.parametrize(
    ("prepare", "decodes", "layer"),
    [
        (lambda inputs: inputs / 255, False, "encoder.1"),
        (lambda inputs: inputs - 5, False, "encoder.1"),
        (lambda inputs: inputs, True, "decoder"),
        (lambda inputs: 0.7 * inputs + 0.3 * inputs.flip(0), False, None),
    ],
    ids=["scaled", "shifted", "not reached", "mixup"],
)
def test_lightning_warns_if_forward_would_measure_other_statistics_than_training_has(prepare, decodes, layer):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, callbacks=[ForLightning()], **quiet)
    with pytest.warns(UserWarning, match=f"BatchNorm layer '{layer}'") if layer else contextlib.nullcontext():
        trainer.fit(Autoencoder(prepare, decodes), DataLoader(TRAINING, 32))


@pytest.mark.slow
def test_both_choose_the_length_with_the_lowest_validation_loss(tmp_path):
    module = run_lightning(tmp_path, "PostHoc", [ForLightning(choose_length=module_loss)])
    trainer = run_transformers(tmp_path, "PostHoc", lambda trainer: [ForTransformers(choose_length=trainer)])
    for optimizer, model in [(module.optimizer, module), (trainer.optimizer.optimizer, trainer.model)]:
        assert len(set(optimizer.length_scores.values())) > 4
        assert validation_loss(snapshot(model)) == pytest.approx(min(optimizer.length_scores.values()))


@pytest.fixture(scope="module")
def distributed(tmp_path_factory):
    return on_two_processes(run_both_on_a_process, tmp_path_factory.mktemp("trainers"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_two_processes_agree_on_the_average_and_resume_exactly(kind, distributed):
    (final, iterates, score), chosen, resumed = distributed[0][kind]
    assert_is_the_average(final, iterates)
    assert score == pytest.approx(validation_loss(final))
    assert_identical(resumed[0], chosen[0])
    assert_identical([run[0] for run in distributed[1][kind]], [final, chosen[0], chosen[0]])


def test_what_cannot_work_is_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="only PostHocAveraging"):
        run_lightning(tmp_path, callbacks=[ForLightning(choose_length=module_loss)])
    with pytest.raises(ValueError, match="must be the Trainer"):
        ForTransformers(choose_length=True)
    with pytest.raises(ValueError, match="batches is empty"):
        ForLightning(batches=[])
    monkeypatch.setitem(OPTIMIZERS, "Adam", torch.optim.Adam)
    for run in (run_lightning, run_transformers):
        with pytest.raises(ValueError, match="no optimizer that holds an average"):
            run(tmp_path, "Adam")


def test_a_stream_needs_its_batches_given(tmp_path, monkeypatch):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(TRAINING)

    monkeypatch.setattr("trainer_workers.TRAINING", Stream())
    with pytest.raises(ValueError, match="pass a list of batches"):
        run_lightning(tmp_path)
    module = run_lightning(tmp_path, callbacks=[ForLightning(batches=DataLoader(TRAINING, 32))])
    assert_is_the_average(module.state_dict(), module.iterates)


def test_taking_batches_follows_the_sampler_and_leaves_it_alone():
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(range(100), 5, sampler=torch.utils.data.SubsetRandomSampler(range(50), generator))
    taken = take_batches(loader, 2)
    assert_identical(taken, list(loader)[::5])
