"""Shapes, dtypes and file contents that nobody thought of."""

import gzip
import io
import math
import struct

import numpy as np
import pytest
import torch
from enumeration import randomised
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import torchstoch
from torchstoch import datasets, mcmc
from torchstoch._kernels.belief_nets import select_backend
from torchstoch.nn import DBN, RBM, SigmoidBeliefNet

quick = settings(
    max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
sizes, floats = st.integers(1, 70), st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64])
pixels = arrays.arrays(np.uint8, arrays.array_shapes(min_dims=2, max_dims=4, max_side=4))


def idx_bytes(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()


def npy_bytes(values):
    np.save(buffer := io.BytesIO(), np.asfortranarray(values))
    return buffer.getvalue()


@quick
@given(sizes, sizes, st.integers(1, 140))
def test_the_kernels_agree_with_plain_pytorch_at_any_size(visible, hidden, rows):
    rbm, bits, causes = (
        randomised(RBM(visible, hidden)),
        torch.rand(rows, visible).round(),
        torch.rand(rows, hidden).round(),
    )
    engine = select_backend("numba", rbm.weight)
    torch.testing.assert_close(
        rbm._machine(engine).free_energy(engine.draw(bits)).float(), rbm.free_energy(bits), atol=1e-3, rtol=1e-5
    )
    inference = engine.inference(rbm.weight.T, rbm.visible_bias)
    drawn, log_probs = inference.resample(engine.draw(causes), rbm.hidden_bias.detach()[None], engine.draw(bits))
    law = torch.distributions.Bernoulli(logits=engine.to_tensor(drawn, hidden) @ rbm.weight + rbm.visible_bias)
    torch.testing.assert_close(log_probs.float(), law.log_prob(bits).sum(1), atol=1e-3, rtol=1e-5)


@quick
@given(
    st.lists(st.integers(1, 3), max_size=3),
    floats,
    st.sampled_from(["binary", "gaussian"]),
    st.sampled_from([bool, np.uint8, np.float64]),
)
def test_outputs_keep_the_batch_shape_and_take_the_models_dtype(batch, dtype, visible, input_dtype):
    rbm, rows = RBM(5, 7, visible=visible, dtype=dtype), np.ones((*batch, 5), input_dtype)
    for output, tail in [
        (rbm(rows), [7]),
        (rbm.gibbs(rows), [5]),
        (rbm.free_energy(rows), []),
        (rbm.sample_hidden(rows), [7]),
    ]:
        assert (list(output.shape), output.dtype) == (batch + tail, dtype)


@quick
@given(st.sampled_from([DBN, SigmoidBeliefNet]), st.lists(st.integers(1, 6), min_size=2, max_size=4), floats)
def test_any_net_survives_a_file_and_fills_gaps(tmp_path, kind, layers, dtype):
    torchstoch.save(net := randomised(kind(layers, dtype=dtype)), tmp_path / "model.pt")
    torch.testing.assert_close(torchstoch.load(tmp_path / "model.pt").state_dict(), net.state_dict(), rtol=0, atol=0)
    mean = net.impute(torch.ones(2, layers[0]), torch.arange(layers[0]) > 0, steps=4).mean
    assert mean.dtype == dtype
    assert (mean[:, 1:] == 1).all()


@quick
@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.lists(st.integers(1, 3), max_size=3),
    st.integers(1, 4),
    st.sampled_from([mcmc.HMC, mcmc.Metropolis]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_draws_have_the_shape_and_dtype_of_the_state(event, chains, kernel, dtype):
    initial = torch.zeros(chains, *event, dtype=dtype)
    trace = mcmc.sample(lambda x: -x.reshape(chains, -1).square().sum(1), initial, kernel=kernel(), draws=5, warmup=5)
    assert (list(trace.draws.shape), list(trace.mean().shape), trace.draws.dtype) == ([chains, 5, *event], event, dtype)
    assert trace.cov().shape == (math.prod(event),) * 2


@pytest.mark.filterwarnings("ignore:.*holds bytes no larger than")
@quick
@given(pixels, st.sampled_from([idx_bytes, npy_bytes]), st.booleans())
def test_every_form_of_a_file_gives_the_same_pixels(tmp_path, values, encode, is_zipped):
    assume(not 1 < values.max() < 10)  # These are refused as codes.
    (tmp_path / "images").write_bytes(gzip.compress(encode(values)) if is_zipped else encode(values))
    np.testing.assert_allclose(datasets.read(tmp_path / "images"), values / (255 if values.max() > 1 else 1), rtol=1e-6)


@quick
@given(pixels, st.sampled_from([idx_bytes, npy_bytes, lambda values: gzip.compress(idx_bytes(values))]), st.data())
def test_a_cut_off_file_is_refused_by_name(tmp_path, values, encode, data):
    whole = encode(values)
    (tmp_path / "images").write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(ValueError, match="images"):
        datasets.read(tmp_path / "images")


@quick
@given(st.data())
def test_a_changed_byte_never_gives_another_model(tmp_path, data):
    torchstoch.save(rbm := randomised(RBM(20, 10)), path := tmp_path / "model.pt")
    contents = bytearray(path.read_bytes())
    contents[data.draw(st.integers(0, len(contents) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(contents)
    try:
        loaded = torchstoch.load(path)
    except ValueError:
        return
    torch.testing.assert_close(loaded.state_dict(), rbm.state_dict(), rtol=0, atol=0)
