"""A transformer to train from scratch, and pretrained nets to fine-tune, all small enough for a CPU."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torchstoch_recipes.anytime import Text, Transformer, manual

from torchstoch import datasets

Batch = tuple[Tensor, Tensor]


@dataclass
class Task:
    """A model and its data. Settings are chosen on `validation`, and figures are reported on `test`."""

    build: Callable[[], nn.Module]
    draw_batch: Callable[[], Batch]
    validation: Batch
    test: Batch
    steps: int


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    outputs = model(inputs)
    return cross_entropy(getattr(outputs, "logits", outputs).flatten(0, -2), targets.flatten())


def text_task(build: Callable[[], nn.Module], tokens: Tensor, batch_size: int, held_out: int, steps: int) -> Task:
    """Predict the next token."""
    text = Text.split(tokens, held_out)

    def shifted(windows: Tensor) -> Batch:
        return windows[:, :-1], windows[:, 1:]

    def draw_batch() -> Batch:
        return shifted(text.training[torch.randint(len(text.training), (batch_size,))])

    return Task(build, draw_batch, shifted(text.validation), shifted(text.test), steps)


def characters() -> Task:
    symbols, tokens = torch.tensor(list(map(ord, manual()))).unique(return_inverse=True)
    return text_task(partial(Transformer, len(symbols)), tokens, batch_size=12, held_out=256, steps=1000)


def distilgpt2(lora: bool) -> Task:
    """The vocabulary is cut to the tokens that occur in the text, which halves the work."""
    import peft
    import transformers

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    used, tokens = torch.tensor(tokenizer(manual(), verbose=False).input_ids).unique(return_inverse=True)
    settings = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "use_cache": False}
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(name, **settings)
    embeddings = nn.Parameter(pretrained.lm_head.weight.detach()[used])
    pretrained.transformer.wte.weight = embeddings
    pretrained.lm_head.weight = embeddings

    def build() -> nn.Module:
        model = deepcopy(pretrained)
        return peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True)) if lora else model

    return text_task(build, tokens, batch_size=2, held_out=32, steps=100)


def resnet18() -> Task:
    """From ImageNet to Fashion-MNIST at 32 x 32 pixels, with a new last layer."""
    import timm

    images, labels = datasets.fashion_mnist(train=True)
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True)

    def take(rows: Tensor) -> Batch:
        pictures = pad(images[rows].view(-1, 1, 28, 28), (2, 2, 2, 2))
        return ((pictures - 0.45) / 0.23).expand(-1, 3, -1, -1), labels[rows]

    def build() -> nn.Module:
        model = deepcopy(pretrained)
        model.reset_classifier(10)
        return model

    validation, test = torch.arange(59_000, 60_000).chunk(2)
    return Task(build, lambda: take(torch.randint(59_000, (16,))), take(validation), take(test), steps=100)


TASKS: dict[str, Callable[[], Task]] = {
    "characters": cache(characters),
    "ResNet-18": cache(resnet18),
    "distilgpt2": cache(partial(distilgpt2, lora=False)),
    "distilgpt2, LoRA": cache(partial(distilgpt2, lora=True)),
}
