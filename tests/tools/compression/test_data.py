import numpy as np
import pytest

from sparsec.errors import InputError
from sparsec.frontend.onnx.read import read_model
from sparsec.tools.compression.data import gather
from sparsec.tools.compression.files import read_data, read_labels
from tests.compressible import correlated, perceptron, texts, transformer


def sentences(batches):
    pairs = (pair for feeds in batches for pair in zip(feeds["input_ids"], feeds["attention_mask"], strict=True))
    return sorted(tuple(ids[mask == 1]) for ids, mask in pairs)


def test_padded_texts_are_trimmed_and_batched_by_length():
    given = texts(300, length=40)
    data, usual = gather(read_model(transformer()), [given])
    batches = data.batches(256)
    assert sentences(batches) == sentences([given])
    assert np.mean(np.concatenate([feeds["attention_mask"].ravel() for feeds in batches])) > 0.9
    assert len(usual["input_ids"]) == 32


def test_examples_may_come_one_by_one_and_repeat():
    rows = correlated(40, 32)
    data, usual = gather(read_model(perceptron()), [{"x": row} for row in [*rows, *rows]], np.arange(80) % 40)
    assert len(data.examples) == 40 and usual["x"].shape == (1, 32)
    assert all((example.feeds["x"] == rows[example.label]).all() for example in data.examples)


def test_a_fixed_batch_is_kept_to():
    data, usual = gather(read_model(perceptron(batch=3)), [{"x": correlated(20, 32)}])
    assert [len(feeds["x"]) for feeds in [usual, *data.batches(512)]] == [3] * 7


def test_each_npz_file_is_a_feed(tmp_path):
    for length in (5, 9):
        np.savez(tmp_path / f"{length}.npz", **texts(10, length=length))
    feeds = read_data(read_model(transformer()), [str(file) for file in sorted(tmp_path.iterdir())], None, False)
    assert [each["input_ids"].shape for each in feeds] == [(10, 5), (10, 9)]


@pytest.mark.parametrize("content", [b"1\n0\n2\n", b"\xef\xbb\xbf1\r\n0\r\n2\r\n\r\n", b"1\r0\r2"])
def test_labels_are_read_however_they_were_saved(tmp_path, content):
    (tmp_path / "labels.txt").write_bytes(content)
    assert read_labels(tmp_path / "labels.txt").tolist() == [1, 0, 2]


def test_another_encoding_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "labels.txt").write_text("1\n0\n2", "utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_labels(tmp_path / "labels.txt")


@pytest.mark.parametrize("labels", [["cat", "dog"], [0.5, 1], np.eye(3)])
def test_labels_must_be_class_numbers(labels):
    with pytest.raises(InputError, match="label"):
        read_labels(labels)


@pytest.mark.ml
def test_text_goes_through_the_tokenizer_beside_the_model(tmp_path):
    import onnx
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    transformers.BertTokenizer({word: at for at, word in enumerate(vocabulary)}).save_pretrained(tmp_path)
    onnx.save(transformer(), tmp_path / "model.onnx")
    (tmp_path / "texts.txt").write_bytes(b"\xef\xbb\xbfgood film\r\n\r\nfilm\r\n")
    feeds = read_data(read_model(tmp_path / "model.onnx"), [str(tmp_path / "texts.txt")], None, False)
    assert [each["input_ids"].tolist() for each in feeds] == [[[2, 5, 6, 3]], [[2, 6, 3]]]


@pytest.mark.ml
def test_pictures_go_through_the_named_preprocessor(tmp_path):
    import transformers
    from PIL import Image

    from tests.compressible import convolutional

    transformers.ViTImageProcessor(size={"height": 12, "width": 12}).save_pretrained(tmp_path / "settings")
    (tmp_path / "pictures/red").mkdir(parents=True)
    Image.new("RGBA", (30, 20), (255, 0, 0, 255)).save(tmp_path / "pictures/red/one.PNG")
    (tmp_path / "pictures/._one.png").write_text("left by another system")
    arguments = read_model(convolutional()), [str(tmp_path / "pictures")], str(tmp_path / "settings"), False
    (feeds,) = read_data(*arguments)
    assert feeds["x"].shape == (1, 3, 12, 12) and feeds["x"].mean(axis=(0, 2, 3)).tolist() == [1, -1, -1]
    (tmp_path / "pictures/two.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"two\.jpg cannot be read"):
        read_data(*arguments)
