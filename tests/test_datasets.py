import gzip
import hashlib
import io
import re
import struct
from importlib import resources

import numpy as np
import pytest
import torch
from enumeration import MOST_STANDARD_ERRORS

from torchstoch import datasets

PIXELS = np.arange(0, 240, 10, dtype=np.uint8).reshape(2, 3, 4)
GREYS = PIXELS.astype(np.float32) / 255


def idx(array, code=0x08):
    return bytes([0, 0, code, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_the_bundled_files_have_their_published_checksums():
    folder = resources.files("torchstoch_data")
    listed = re.findall(r"\| `(\S+)` \| `(\w+)` \|", (folder / "README.md").read_text("utf-8"))
    assert len(listed) == 4
    for name, checksum in listed:
        assert hashlib.md5(gzip.decompress((folder / "mnist" / f"{name}.gz").read_bytes())).hexdigest() == checksum


@pytest.mark.parametrize(("train", "count", "first"), [(True, 60_000, [5, 0, 4]), (False, 10_000, [7, 2, 1])])
def test_mnist(train, count, first):
    images, labels = datasets.mnist(train=train)
    assert (images.shape, images.dtype, labels.dtype) == ((count, 784), torch.float32, torch.int64)
    assert (images.min(), images.max(), labels[:3].tolist()) == (0, 1, first)


@pytest.mark.parametrize(("load", "name"), [(datasets.fashion_mnist, "FashionMNIST"), (datasets.kmnist, "KMNIST")])
def test_torchvision_sets_come_in_the_same_form(tmp_path, load, name):
    with pytest.raises(OSError, match=f"{name} is missing .* put its four unpacked IDX files there"):
        load(root=tmp_path, download=False)
    folder = tmp_path / name / "raw"
    folder.mkdir(parents=True)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(idx(PIXELS))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx(np.array([3, 9], np.uint8)))
    images, labels = load(train=False, root=tmp_path, download=False)
    np.testing.assert_array_equal(images, GREYS.reshape(2, 12))
    assert (labels.tolist(), labels.dtype) == ([3, 9], torch.int64)


READABLE = {
    "idx": (idx(PIXELS), GREYS),
    "gzip": (gzip.compress(idx(PIXELS)), GREYS),
    "float idx": (idx(GREYS.astype(">f4"), 0x0D), GREYS),
    "npy": (npy(PIXELS), GREYS),
    "gzipped npy": (gzip.compress(npy(PIXELS)), GREYS),
    "float64 npy": (npy(GREYS.astype(float)), GREYS),
    "fortran npy": (npy(np.asfortranarray(PIXELS)), GREYS),
    "bool npy": (npy(PIXELS > 99), PIXELS > 99),
    "bits as bytes": (npy((PIXELS > 99).astype(np.uint8)), PIXELS > 99),
}
UNREADABLE = {
    "empty": (b"", "neither an IDX nor a .npy"),
    "text": (b"0,1,0\n", "neither an IDX nor a .npy"),
    "short header": (idx(PIXELS)[:9], "cut off within its header"),
    "cut off": (idx(PIXELS)[:-1], "needs 24 bytes and it has 23"),
    "too long": (idx(PIXELS) + b"\0", "more data than"),
    "cut gzip": (gzip.compress(idx(PIXELS))[:-6], "cut-off or damaged gzip"),
    "labels": (idx(PIXELS.ravel()), "if it holds labels"),
    "no rows": (idx(PIXELS[:0]), "no table of examples"),
    "oversized": (bytes([0, 0, 8, 3]) + b"\xff" * 12, "over the limit"),
    "cut npy": (npy(PIXELS)[:-1], "cut off"),
    "objects": (npy(np.array([{}, []], object)), "holds object"),
    "strings": (npy(np.array([["a"]])), "not real numbers"),
    "unscaled": (npy(PIXELS.astype(float)), "from 0 to 230; divide"),
    "nan": (npy(GREYS * np.nan), "NaN"),
}


@pytest.mark.parametrize("form", READABLE)
def test_files_are_read_by_their_contents(tmp_path, form):
    contents, expected = READABLE[form]
    (tmp_path / "images.gz").write_bytes(contents)
    np.testing.assert_array_equal(datasets.read(tmp_path / "images.gz"), expected.astype(np.float32), strict=True)


@pytest.mark.parametrize("form", UNREADABLE)
def test_bad_files_are_named_with_the_cause(tmp_path, form):
    contents, message = UNREADABLE[form]
    (tmp_path / "images").write_bytes(contents)
    with pytest.raises(ValueError, match=f"images .*{message}"):
        datasets.read(tmp_path / "images")


def test_binarize_draws_each_pixel_with_its_grey_value():
    grey = torch.tensor([0, 0.1, 0.5, 0.9, 1]).expand(400_000, -1)
    bits = datasets.binarize(grey, seed=0)
    assert ((bits.mean(0) - grey[0]).abs() <= MOST_STANDARD_ERRORS * (grey[0] * (1 - grey[0]) / len(grey)).sqrt()).all()
    assert torch.equal(datasets.binarize(grey.double().numpy(), seed=0), bits.double())
    assert not torch.equal(datasets.binarize(grey, seed=1), bits)
    with pytest.raises(ValueError, match="images must lie in"):
        datasets.binarize(PIXELS)


def test_bytes_that_are_no_pixels_get_a_warning(tmp_path):
    np.save(tmp_path / "counts.npy", 16 * np.eye(4, dtype=np.uint8))
    with pytest.warns(UserWarning, match="no larger than 16"):
        datasets.read(tmp_path / "counts.npy")


def test_genotypes_are_not_taken_for_pixels(tmp_path):
    np.save(tmp_path / "genotypes.npy", np.array([[0, 1], [2, 0]], np.uint8))
    with pytest.raises(ValueError, match="codes or counts and not pixels; model them as categories"):
        datasets.read(tmp_path / "genotypes.npy")
