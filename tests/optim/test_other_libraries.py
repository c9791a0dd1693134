"""The averages beside the layers, proxies and optimizers of other libraries."""

import copy
from functools import partial

import pytest
import torch
from optimizers import ALL, assert_identical, batch, loss_of, new_model, outcome, reference, train, weights
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from trainer_workers import TRAINING, VALIDATION, Net, assert_is_the_average, snapshot

from torchstoch.optim import AutoSGD, ExponentialAveraging, PolyakAveraging, PostHocAveraging

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def polyak(parameters):
    return PolyakAveraging(torch.optim.Adam(parameters, 0.1), eta=2)


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def mean_of(iterates):
    return [sum(each) / len(iterates) for each in zip(*iterates, strict=True)]


@pytest.fixture
def lora():
    return partial(pytest.importorskip("loralib").Linear, r=2)


@pytest.mark.parametrize("make", [polyak, AutoSGD])
@pytest.mark.parametrize("starts_in_eval", [False, True])
def test_loralibs_frozen_weights_stay_and_the_copy_is_the_average(make, starts_in_eval, lora):
    model = nn.Sequential(lora(4, 2))
    optimizer = make(trainable(model))
    train(model, optimizer, range(30))
    state = optimizer.averaged_state_dict(model)
    inputs = batch(0)[0]
    expected = inputs @ (state["0.weight"] + state["0.lora_B"] @ state["0.lora_A"] / 2).T + state["0.bias"]
    model.train(not starts_in_eval)
    before = copy.deepcopy(model.state_dict())
    with optimizer.averaged(model):
        torch.testing.assert_close(model.eval()(inputs), expected)
    model.train(not starts_in_eval)
    torch.testing.assert_close(optimizer.averaged_module(model)(inputs), expected)
    assert_identical(model.state_dict(), before)


@pytest.mark.slow
@pytest.mark.parametrize("has_callback", [False, True])
def test_loralib_under_the_trainer_of_transformers(has_callback, lora, tmp_path):
    transformers = pytest.importorskip("transformers")
    from torchstoch.transformers import AveragingCallback

    def run(resume=None):
        net = Net()
        net.layers = nn.Sequential(lora(4, 1))
        frozen = net.layers[0].weight.clone()
        options = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 6, "lr_scheduler_type": "constant"}
        arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=1, use_cpu=True, report_to=[], **options)
        optimizer = polyak(trainable(net))
        data = {"train_dataset": TRAINING, "eval_dataset": VALIDATION}
        callbacks = [AveragingCallback()] * has_callback
        trainer = transformers.Trainer(net, arguments, **data, optimizers=(optimizer, None), callbacks=callbacks)
        trainer.train(resume)
        score = [record["eval_loss"] for record in trainer.state.log_history if "eval_loss" in record][-1]
        net.train()
        rows = [torch.stack([row[key] for row in VALIDATION]) for key in ("inputs", "labels")]
        assert optimizer._is_swapped()
        assert net(*rows)["loss"].item() == pytest.approx(score, rel=1e-5)
        optimizer.train()
        # Without the callback the layer merges before the optimizer hears of it, and its own rounding remains.
        torch.testing.assert_close(net.layers[0].weight.data, frozen, rtol=0, atol=0 if has_callback else 1e-6)
        return snapshot(net)

    whole = run()
    if has_callback:
        assert_identical(run(str(tmp_path / "checkpoint-6")), whole)


@pytest.mark.slow
def test_peft_adapters_are_averaged_and_the_base_takes_no_memory():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(new_model(), peft.LoraConfig(r=2, target_modules=["0", "2"]))
    optimizer = PolyakAveraging(torch.optim.AdamW(model.parameters(), 0.05))
    iterates = []
    for index in range(6):
        train(model, optimizer, [index])
        iterates.append(weights(model))
    assert len(optimizer.state) == 4
    teacher = optimizer.averaged_module(model)
    torch.testing.assert_close(weights(teacher), mean_of(iterates))
    with optimizer.averaged(model):
        torch.testing.assert_close(loss_of(teacher.merge_and_unload(), 0), loss_of(model, 0))
    assert_identical(weights(model), iterates[-1])


@pytest.mark.slow
def test_the_cache_of_a_layer_of_timm_follows_the_average():
    attention = pytest.importorskip("timm.models.levit").Attention(8, 4, num_heads=2, resolution=2)
    optimizer = ExponentialAveraging(torch.optim.SGD([attention.attention_biases], 100))
    inputs = torch.randn(5, 4, 8)
    nn.init.ones_(attention.proj.ln.bn.weight)
    teacher = optimizer.averaged_module(attention, [inputs])
    for _ in range(3):
        teacher(inputs)
        train(attention, optimizer, range(2), lambda model, _: model(inputs)[0].square().mean())
        optimizer.averaged_module(attention, [inputs], out=teacher)
    biases = optimizer.averaged_state_dict(attention)["attention_biases"]
    assert biases.any()
    assert_identical(teacher.get_attention_biases(inputs.device), biases[:, teacher.attention_bias_idxs])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "name"),
    [("timm.optim", "Lamb"), ("bitsandbytes.optim", "AdamW8bit"), ("torchao.optim", "AdamW8bit")],
)
def test_another_librarys_optimizer_is_only_watched_and_resumes_exactly(module, name, tmp_path):
    inner = partial(getattr(pytest.importorskip(module), name), lr=0.01)

    def build(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 2))  # Smaller tensors are not quantised.
        return model, wrap(inner(model.parameters()))

    with torch.compiler.set_stance("force_eager"):
        alone, whole, resumed = build(lambda optimizer: optimizer), build(PolyakAveraging), build(PolyakAveraging)
        iterates = []
        for index in range(6):
            train(*alone, [index])
            iterates.append(weights(alone[0]))
        train(*whole, range(3))
        with whole[1].averaged():
            for source, target in zip(whole, resumed, strict=True):
                torch.save(source.state_dict(), tmp_path / "state.pt")
                target.load_state_dict(torch.load(tmp_path / "state.pt"))
        resumed[1].train()
        for pair in (whole, resumed):
            train(*pair, range(3, 6))
    assert_identical(outcome(*resumed), outcome(*whole))
    assert_identical(weights(whole[0]), iterates[-1])
    torch.testing.assert_close(outcome(*whole)[4:], mean_of(iterates))


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        partial(prune.l1_unstructured, name="weight", amount=0.5),
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
    ],
)
def test_a_pruned_or_normalised_model_can_be_copied(change):
    model = new_model()
    change(model[0])
    optimizer = polyak(model.parameters())
    train(model, optimizer, range(6))
    teacher = optimizer.averaged_module(model)
    shown = teacher[0].weight.clone()
    with optimizer.averaged(model):
        assert_identical([loss_of(teacher, 0), shown], [loss_of(model, 0), model[0].weight])


@pytest.mark.parametrize("library", ["Lightning", "Fabric"])
def test_a_proxy_shares_one_state_with_its_optimizer(library):
    lightning = pytest.importorskip("lightning")
    model = new_model()
    optimizer = PostHocAveraging(torch.optim.SGD(model.parameters(), 0.3), every=2)
    if library == "Fabric":
        proxy = lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)
    else:
        proxy = lightning.pytorch.core.optimizer.LightningOptimizer(optimizer)
    train(model, optimizer, range(40))
    assert proxy.every == 2
    chosen = proxy.choose_length(lambda: loss_of(model, 0), model, lengths=[0.05, 0.177])
    assert optimizer.state_dict()["param_groups"][0]["posthoc_length"] == optimizer.length == chosen != 1 / 9
    proxy.length = 0.25
    before = outcome(model, optimizer)
    proxy.eval()
    assert optimizer.length == 0.25
    assert_identical(weights(model), before[4:])
    optimizer.train()
    assert_identical(outcome(model, proxy), before)


def test_a_scheduler_on_fabrics_proxy_steps_once():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    model = new_model()
    proxy = fabric.setup_optimizers(ALL["Polyak(Adam)"](model.parameters()))
    torch.optim.lr_scheduler.StepLR(proxy, 100)
    train(model, proxy, range(5))
    assert_identical(outcome(model, proxy), reference("Polyak(Adam)", 5))


@pytest.mark.filterwarnings("ignore", "error:.*BatchNorm")
def test_a_lightning_module_with_no_forward_gets_its_statistics_from_training_step():
    lightning = pytest.importorskip("lightning")
    from torchmetrics import SumMetric

    from torchstoch.lightning import AveragingCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = Net().layers
            self.rows, self.losses, self.iterates = SumMetric(), [], []

        def configure_optimizers(self):
            optimizer = polyak(self.parameters())
            optimizer.register_step_post_hook(lambda *_: self.iterates.append(snapshot(self.layers)))
            return optimizer

        def training_step(self, batch, batch_idx):
            loss = (self.layers(batch["inputs"]) - batch["labels"]).square().mean()
            self.log("loss", loss)
            self.rows.update(len(batch["inputs"]))
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            pass

    module = Module()
    trainer = lightning.Trainer(max_epochs=2, callbacks=[AveragingCallback()], **QUIET)
    trainer.fit(module, DataLoader(TRAINING, 16), DataLoader(VALIDATION, 16))
    iterates = [{f"layers.{name}": value for name, value in each.items()} for each in module.iterates]
    assert_is_the_average(module.state_dict(), iterates)
    assert (len(module.losses), module.rows.compute()) == (12, 2 * 96)
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="would step the optimizer"):
        lightning.Trainer(max_epochs=1, callbacks=[AveragingCallback()], **QUIET).fit(module, DataLoader(TRAINING, 16))
