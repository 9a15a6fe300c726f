"""Pretrained networks from Hugging Face, and small tasks for them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from inference.networks.splits import DEBIAN_FOLDER
from pyrofed import datasets

#: Where Debian's `fortunes` puts its quotations, with a file for each topic.
FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("computers", "politics", "science", "men-women", "art")
#: The texts of a topic, and the words of a text.
TEXTS, WORDS = 160, range(5, 21)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Task:
    module: nn.Module
    #: (the module or its Bayesian form, a minibatch's inputs) → logits.
    logits: Callable[[Any, Any], Tensor]
    #: Row numbers → those rows, whose minibatches are (inputs, labels).
    loader: Callable[[Tensor], DataLoader]
    #: The first ``training`` rows are for training, and the rest for testing.
    labels: Tensor
    training: int


def resnet(seed: int) -> Task:
    """ResNet-18's last block and a new head, on Fashion-MNIST at 64 × 64."""
    import timm

    module = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name.startswith(("layer4.1.", "fc.")))
    train, test = (datasets.load("fashion-mnist", DEBIAN_FOLDER, part) for part in (True, False))
    own = slice(400 * seed, 400 * (seed + 1))
    x, y = torch.cat([train.x[own], test.x[:2000]]), torch.cat([train.y[own], test.y[:2000]])
    x = (nn.functional.interpolate(x, 64, mode="bilinear").expand(-1, 3, -1, -1) - 0.45) / 0.225

    def loader(rows: Tensor) -> DataLoader:
        return DataLoader(TensorDataset(x[rows], y[rows]), 32, shuffle=True)

    return Task(module, lambda network, images: network(images), loader, y, 400)


def minilm(seed: int) -> Task:
    """MiniLM with LoRA and a new head, on the topics of short quotations."""
    import peft
    import transformers

    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=len(TOPICS)
    )
    adapters = peft.LoraConfig(
        task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"]
    )
    module = peft.get_peft_model(base, adapters).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = [(text, label) for label, topic in enumerate(TOPICS) for text in _quotations(topic)]
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(seed))
    texts = [texts[row] for row in order]

    def collate(rows: list[tuple[str, int]]) -> tuple[Any, Tensor]:
        words, labels = zip(*rows, strict=True)
        tokens = tokenizer(words, padding=True, truncation=True, max_length=24, return_tensors="pt")
        return tokens, torch.tensor(labels)

    def loader(rows: Tensor) -> DataLoader:
        own: Any = [texts[row] for row in rows]
        return DataLoader(own, 32, shuffle=True, collate_fn=collate)

    labels = torch.tensor([label for _, label in texts])
    return Task(module, lambda network, tokens: network(**tokens).logits, loader, labels, 160)


def _quotations(topic: str) -> list[str]:
    """Without the names of their authors."""
    entries = (FORTUNES / topic).read_text(errors="ignore").split("\n%\n")
    words = (entry.partition("\t\t--")[0].split() for entry in entries)
    return [" ".join(text) for text in words if len(text) in WORDS][:TEXTS]


TASKS = {"resnet": resnet, "minilm": minilm}
