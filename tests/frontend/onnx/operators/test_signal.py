import numpy as np
import pytest

import sparsec
from tests.graphs import Graph, assert_matches_onnxruntime


def as_parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


def test_fixed_lengths_of_every_kind_of_factor():
    g, lengths = Graph(), (1, 2, 24, 35, 67)
    x = g.input("x", [2, 30, 3, 2])
    module = sparsec.compile(g.model(*(g.op("DFT", x, length, 1) for length in lengths)), verify=False)
    signal = g.random(2, 30, 3, 2)
    for length, got in zip(lengths, module.run(None, {"x": signal}), strict=True):
        np.testing.assert_allclose(got, as_parts(np.fft.fft(signal @ [1, 1j], length, 1)), atol=2e-5)


def test_a_dynamic_length_there_and_back():
    g = Graph()
    x = g.input("x", ["batch", "length", 1])
    spectrum = g.op("DFT", x, onesided=1)
    back = g.op("DFT", spectrum, g.op("Gather", g.op("Shape", x), 1), onesided=1, inverse=1)
    module = sparsec.compile(g.model(spectrum, back), verify=False)
    for batch, length in [(1, 1), (2, 2), (3, 16), (2, 17), (0, 5), (0, 4), (1, 1001), (1, 2048), (11, 128)]:
        signal = g.random(batch, length, 1)
        got, again = module.run(None, {"x": signal})
        np.testing.assert_allclose(got, as_parts(np.fft.rfft(signal[..., 0])), atol=1e-4)
        np.testing.assert_allclose(again, signal, atol=1e-5)


def test_a_mel_spectrogram():
    g = Graph(opset=17)
    x = g.input("x", ["batch", "samples", 1])
    spectrum = g.op("STFT", x, 7, g.op("HannWindow", 40))
    power = g.op("ReduceSumSquare", spectrum, axes=[-1], keepdims=0)
    mel = g.op("MatMul", power, g.op("MelWeightMatrix", 8, 40, 8000, 100.0, 3800.0))
    both_sides = g.op("STFT", g.op("Concat", x, g.op("Abs", x), axis=2), 3, "", 8, onesided=0)
    feeds = [{"x": g.random(*shape, 1)} for shape in ((1, 40), (3, 101))]
    module = assert_matches_onnxruntime(g.model(spectrum, mel, both_sides), *feeds, tolerance=1e-4)
    assert not module.run(None, {"x": np.zeros((1, 50, 1), np.float32)})[0].any()
    with pytest.raises(sparsec.SparsecError, match=r"STFT.*holds a frame of 40"):
        module.run(None, {"x": g.random(1, 39, 1)})


def test_pytorchs_atan2_of_a_real_or_empty_bin():
    g = Graph()
    real, imaginary = g.op("Split", g.op("DFT", g.input("x", [2, 4, 1])), axis=2, num_outputs=2, outputs=2)
    angle = g.op("Atan", g.op("Div", imaginary, real))
    turned = g.op("Where", g.op("Greater", imaginary, 0.0), g.op("Add", angle, np.pi), g.op("Sub", angle, np.pi))
    module = sparsec.compile(g.model(g.op("Where", g.op("Less", real, 0.0), turned, angle)), verify=False)
    signal = np.float32([[1, 1, 1, 1], [-1, 2, -4, 0]])
    (phase,) = module.run(None, {"x": signal[..., None]})
    assert np.isfinite(phase).all()
    np.testing.assert_allclose(phase[1, :, 0], np.angle(np.fft.fft(signal[1])), atol=1e-6)
