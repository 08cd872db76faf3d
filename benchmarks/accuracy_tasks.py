"""Real models with their tasks: unlabelled inputs to fit on, labelled ones to choose by, and labelled ones to report.

The folder of data holds `sst2-{train,dev}.tsv` (sentence, tab, label), `stsb-{train,dev}.csv` (two sentences and a
similarity), and `images/CLASS.jpg` (256×256 ImageNet pictures, named by the index of their class).
"""

import csv
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import scipy.stats

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], Sequence[np.ndarray]]

SENTENCES_AT_ONCE = 32


class Task(ABC):
    """The labelled examples are dealt alternately to "choose", which `evaluate` sees, and to "report"."""

    repository: str
    metric: str

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @abstractmethod
    def export(self, path: Path) -> None: ...

    @abstractmethod
    def unlabelled(self) -> list[Feeds]: ...

    @abstractmethod
    def scorer(self, part: str) -> Callable[[Run], float]: ...

    @abstractmethod
    def timed(self) -> list[Feeds]: ...


class TextTask(Task):
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        super().__init__(folder)
        self.tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")  # BERT's, as both use
        self.tokenizer.enable_padding()

    @abstractmethod
    def rows(self, split: str) -> list[list[str]]: ...

    def labelled(self, part: str) -> list[list[str]]:
        return self.rows("dev")[part == "report" :: 2]

    def batches(self, sentences: Sequence[str]) -> tuple[list[Feeds], np.ndarray]:
        """Sorted by length, with the place that each sentence got."""
        order = np.argsort([len(self.tokenizer.encode(sentence)) for sentence in sentences], kind="stable")
        batches = []
        for start in range(0, len(order), SENTENCES_AT_ONCE):
            encoded = self.tokenizer.encode_batch([sentences[at] for at in order[start : start + SENTENCES_AT_ONCE]])
            ids, mask = (np.array([getattr(each, name) for each in encoded]) for name in ("ids", "attention_mask"))
            batches.append({"input_ids": ids, "attention_mask": mask})
        return batches, order.argsort()

    def unlabelled(self) -> list[Feeds]:
        return self.batches(sorted({sentence for row in self.rows("train") for sentence in row[:-1]}))[0]

    def timed(self) -> list[Feeds]:
        return self.batches([row[0] for row in self.labelled("report")])[0][1::3]

    def answerer(self, sentences: Sequence[str]) -> Callable[[Run], np.ndarray]:
        batches, places = self.batches(sentences)
        return lambda run: np.concatenate([self.answer(run(feeds)[0], feeds) for feeds in batches])[places]

    def answer(self, output: np.ndarray, feeds: Feeds) -> np.ndarray:
        return output

    def _export(self, path: Path, architecture: str, output: str, axes: dict[int, str]) -> None:
        example = self.batches(["a short one", "and one that is a little longer"])[0][0]
        _export(self.repository, architecture, example, {0: "batch", 1: "sequence"}, output, axes, path)


class Similarity(TextTask):
    repository, metric = "sentence-transformers/all-MiniLM-L6-v2", "STS-B, Spearman"

    def export(self, path: Path) -> None:
        self._export(path, "AutoModel", "last_hidden_state", {0: "batch", 1: "sequence"})

    def rows(self, split: str) -> list[list[str]]:
        with (self.folder / f"stsb-{split}.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))

    def answer(self, output: np.ndarray, feeds: Feeds) -> np.ndarray:
        sums = (output * feeds["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def scorer(self, part: str) -> Callable[[Run], float]:
        first, second, similarities = zip(*self.labelled(part), strict=True)
        answers, truth = self.answerer(first + second), list(map(float, similarities))
        return lambda run: 100 * scipy.stats.spearmanr(np.multiply(*np.split(answers(run), 2)).sum(1), truth)[0]


class Sentiment(TextTask):
    repository, metric = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SST-2, accuracy"

    def export(self, path: Path) -> None:
        self._export(path, "AutoModelForSequenceClassification", "logits", {0: "batch"})

    def rows(self, split: str) -> list[list[str]]:
        return [line.split("\t") for line in (self.folder / f"sst2-{split}.tsv").read_text("utf-8-sig").splitlines()]

    def scorer(self, part: str) -> Callable[[Run], float]:
        sentences, labels = zip(*self.labelled(part), strict=True)
        answers, truth = self.answerer(sentences), np.array(labels, int)
        return lambda run: 100 * np.mean(answers(run).argmax(1) == truth)


class Pictures(Task):
    """Half of the pictures are the unlabelled data. With their labels they also serve to choose by."""

    repository, metric = "microsoft/resnet-50", "ImageNet, top-1"

    def export(self, path: Path) -> None:
        example = {"pixel_values": np.zeros((2, 3, 224, 224), np.float32)}
        _export(self.repository, "AutoModelForImageClassification", example, {0: "batch"}, "logits", {0: "batch"}, path)

    def pictures(self, part: str) -> tuple[list[Feeds], np.ndarray]:
        from PIL import Image

        files = sorted((self.folder / "images").glob("*.jpg"))[part == "report" :: 2]
        pixels = np.stack([np.asarray(Image.open(file).convert("RGB"))[16:240, 16:240] for file in files])
        pixels = ((pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)
        feeds = [{"pixel_values": np.ascontiguousarray(picture.transpose(2, 0, 1)[None])} for picture in pixels]
        return feeds, np.array([int(file.stem) for file in files])

    def unlabelled(self) -> list[Feeds]:
        return self.pictures("choose")[0]

    def timed(self) -> list[Feeds]:
        return self.pictures("report")[0][:1]

    def scorer(self, part: str) -> Callable[[Run], float]:
        batches, truth = self.pictures(part)
        return lambda run: 100 * np.mean([run(feeds)[0].argmax() for feeds in batches] == truth)


def _export(
    repository: str, architecture: str, example: Feeds, axes: dict, output: str, output_axes: dict, path: Path
) -> None:
    import torch
    import transformers

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, architecture).from_pretrained(repository)

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(example, tensors, strict=True)))[output]

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Plain().eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=[output],
            dynamic_axes=dict.fromkeys(example, axes) | {output: output_axes},
            opset_version=18,
            dynamo=False,
        )


TASKS: dict[str, type[Task]] = {"minilm": Similarity, "distilbert": Sentiment, "resnet50": Pictures}
