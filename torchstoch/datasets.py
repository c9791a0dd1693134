"""Data sets as tensors, with grey values in [0, 1]."""

from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._data.reading.arrays import read_array
from ._data.rows import as_tensor
from ._seeds import derive_generator, resolve_seed
from ._storage.files import PathLike
from ._units.binary import check_probabilities
from ._warn import warn

__all__ = ["binarize", "fashion_mnist", "kmnist", "mnist", "read"]

_DOWNLOADS = "~/.cache/torchstoch"
_DARKEST_WHITE = 64
_LARGEST_CODE = 9
_CHUNK_ENTRIES = 2**20


def mnist(train: bool = True) -> tuple[Tensor, Tensor]:
    """The MNIST digits of LeCun and Cortes, which ship with the package.

    Returns:
        Images as float32 of shape (60000, 784), or (10000, 784) for the test set, and their labels as int64.
    """
    folder = Path(str(resources.files("torchstoch_data"))) / "mnist"
    part = "train" if train else "t10k"
    labels, _ = read_array(folder / f"{part}-labels-idx1-ubyte.gz")
    return read(folder / f"{part}-images-idx3-ubyte.gz").flatten(1), torch.from_numpy(labels).long()


def fashion_mnist(train: bool = True, *, root: PathLike = _DOWNLOADS, download: bool = True) -> tuple[Tensor, Tensor]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf), in the form of `mnist`. torchvision downloads it to `root` once."""
    return _from_torchvision("FashionMNIST", train, root, download)


def kmnist(train: bool = True, *, root: PathLike = _DOWNLOADS, download: bool = True) -> tuple[Tensor, Tensor]:
    """Kuzushiji-MNIST (Clanuwat et al.), in the form of `mnist`. torchvision downloads it to `root` once."""
    return _from_torchvision("KMNIST", train, root, download)


def _from_torchvision(name: str, train: bool, root: PathLike, download: bool) -> tuple[Tensor, Tensor]:
    import torchvision  # It takes a second to import.

    root = Path(root).expanduser()
    try:
        dataset = getattr(torchvision.datasets, name)(root, train=train, download=download)
    except (RuntimeError, OSError, AssertionError) as error:
        raise OSError(
            f"{name} is missing or damaged in {root / name / 'raw'} and was not downloaded; "
            "check the network, or put its four unpacked IDX files there"
        ) from error
    return dataset.data.flatten(1).float().div_(255), dataset.targets


def read(path: PathLike) -> Tensor:
    """The examples in an IDX or .npy file, plain or gzipped, as float32 in the file's shape.

    Unsigned bytes are taken as pixels and divided by 255, unless they are all 0 or 1; if none is over 9, as in
    genotypes, they are refused. Other types must lie in [0, 1] already. A file of more than 2³¹ values is refused.
    """
    array, stored_as = read_array(Path(path))
    if array.ndim < 2 or array.size == 0:
        raise ValueError(
            f"{path} has shape {array.shape}, which is no table of examples; if it holds labels, name the images"
        )
    examples = torch.from_numpy(np.ascontiguousarray(array))
    if stored_as == np.uint8 and (largest := int(examples.max())) > 1:
        if largest <= _LARGEST_CODE:
            raise ValueError(
                f"{path} holds bytes no larger than {largest}, which are codes or counts and not pixels; "
                "model them as categories with `torchstoch train`, or save them as floats in [0, 1]"
            )
        if largest < _DARKEST_WHITE:
            warn(
                f"{path} holds bytes no larger than {largest}, and as 8-bit pixels they are nearly black; "
                "if they are counts or have fewer bits, save them as floats in [0, 1]"
            )
        examples /= 255
    check_probabilities(examples, str(path))
    return examples


def binarize(images: Any, seed: int | None = None) -> Tensor:
    """Turn each pixel on with its grey value as the probability, as published likelihoods do.

    A seed gives the same bits on every device and for every floating dtype. Thresholding at 0.5 is not the same:
    on MNIST it scores about 16 nats higher.

    Example:
        >>> binarize(torch.tensor([[0.0, 1.0, 1.0]]), seed=0)
        tensor([[0., 1., 1.]])
    """
    images = as_tensor(images, "images").detach().to_dense()
    check_probabilities(images, "images")
    generator = derive_generator(resolve_seed(seed), "binarize")
    dtype = images.dtype if images.is_floating_point() else torch.float32
    bits = torch.empty(images.shape, dtype=dtype, device=images.device)
    for grey, target in zip(images.flatten().split(_CHUNK_ENTRIES), bits.view(-1).split(_CHUNK_ENTRIES), strict=True):
        noise = torch.rand(len(grey), generator=generator, dtype=torch.float32, device="cpu")
        target.copy_(noise.to(grey.device) < grey.float())
    return bits
