import numpy as np
import onnx
from PIL import Image

from examples.classify import main
from tests.graphs import Graph


def test_pictures_are_named_by_their_colour(tmp_path, capsys):
    g = Graph()
    weight = np.zeros((3, 3, 3, 3), np.float32)
    weight[:, :, 1, 1] = np.eye(3)
    colours = g.op("Conv", g.input("pixels", ["batch", 3, 24, 32]), weight, strides=[2, 2])
    onnx.save(g.model(g.op("Flatten", g.op("GlobalAveragePool", colours))), tmp_path / "model.onnx")
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    Image.new("RGBA", (90, 40), "blue").save(tmp_path / "a.png")
    Image.new("RGB", (10, 70), "red").save(tmp_path / "b.jpg")
    model, first, second, labels = (str(tmp_path / name) for name in ("model.onnx", "a.png", "b.jpg", "labels.txt"))
    main([model, first, second, "--labels", labels, "--top", "1"])
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == [first, "blue", second, "red"]
