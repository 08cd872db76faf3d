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
        ("/model/layers.*/self_attn/q_proj/MatMul_Q4", "layers.*/self_attn/q_proj/\n MatMul_Q4"),
        ("/resnet/stages.2/layers.*/layer/layer.1/convolution/Conv", "stages.2/layers.*/layer/\n layer.1/convolution"),
    ],
)
def test_a_fitted_name_keeps_its_numbers_and_whole_words(name, short):
    assert words.fitted(name, 28) == short
