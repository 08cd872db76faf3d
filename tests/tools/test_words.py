import pytest

from sparsec.tools import words


@pytest.mark.parametrize(
    ("spell", "value", "text"),
    [
        (words.size, 999, "999 B"),
        (words.size, 999_600, "1.00 MB"),
        (words.duration, 0.04321, "43.2 ms"),
        (words.duration, 1234, "1,234 s"),
        (words.times, 9.996, "10.0x"),
        (words.times, float("inf"), "unbounded"),
        (words.zeros, 0.99999, "99.9%"),
        (words.zeros, 1, "100%"),
        (words.together, ["/a.0/query/MatMul", "/a.0/key/MatMul"], "/a.0/{query,key}/MatMul"),
        (words.together, ["up", "upper"], "{up,upper}"),
        (words.together, ["a/b", "a/b/b"], "a/b{,/b}"),
        (words.together, [], ""),
    ],
)
def test_spelling(spell, value, text):
    assert spell(value) == text


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("/model/encoder/layer.*/attention/self/query/MatMul", "layer.*/attention/self/query"),
        ("model.encoder.layers.11.mlp.up_proj", "layers.11.mlp.up_proj"),
        ("/resnet/stages.2/layers.*/layer/layer.1/convolution/Conv", "sta.2/lay.*/lay/lay.1/con"),
        ("1234567890" * 4, "..56789012345678901234567890"),
    ],
)
def test_a_shortened_name_keeps_its_numbers(name, short):
    assert words.shortened(name, 28) == short
