"""Train the sample models on Fashion-MNIST and write them, with their data, beside this script.

Needs PyTorch and the data set (`apt install dataset-fashion-mnist`):

    python samples/train.py cnn lstm transformer denoiser
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

HERE = Path(__file__).parent
NOISE = 0.6


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def cnn() -> nn.Module:
    """A VGG-style network."""
    return nn.Sequential(
        *(convolution(1, 32), nn.MaxPool2d(2)),
        *(convolution(32, 64), convolution(64, 64), nn.MaxPool2d(2)),
        *(convolution(64, 128), convolution(128, 128)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
    )


class RowReader(nn.Module):
    """An LSTM that reads an image one row at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(28, 192, batch_first=True), nn.Linear(192, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(images[:, 0])[0][:, -1])


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, tokens, width = x.shape
        qkv = self.qkv(self.norm(x)).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*qkv.unbind(0))
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, tokens, width))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A vision transformer over sixteen 7×7 patches."""

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, width, 7, 7), nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(*(Block(width, 3) for _ in range(3)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.patches(images).flatten(2).transpose(1, 2) + self.positions).mean(1))


class RowDenoiser(nn.Module):
    """Two GRUs that clean an image one row at a time, as a speech denoiser cleans frames."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(28, 160, 2), nn.Linear(160, 28)

    def forward(self, rows: torch.Tensor, state: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, state = self.gru(rows, state)
        return rows * self.head(hidden).sigmoid(), state


MODELS = {"cnn": (cnn, 3), "lstm": (RowReader, 5), "transformer": (Transformer, 5)}


def split(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Images as the models take them, from 0 to 1, and their labels."""
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{name}-{part}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for part, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 1, 28, 28) / np.float32(255), labels.astype(np.int64)


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(128)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    model.eval()


def write_denoiser(images: np.ndarray) -> None:
    """It learns on four images in a row, and is exported for one step. Its samples are noisy images, as sequences."""
    model, clean = RowDenoiser(), torch.from_numpy(images).reshape(-1, 4 * 28, 28)
    batches = torch.randperm(len(clean)).split(32)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        rows = clean[batch].transpose(0, 1)
        functional.mse_loss(model(rows + NOISE * torch.rand_like(rows))[0], rows).backward()
        optimizer.step()
        schedule.step()
    noisy = images[:160, 0] + NOISE * np.random.default_rng(0).random((160, 28, 28), np.float32)
    np.savez_compressed(HERE / "sequences.npz", row=noisy[:, :, None, None].astype(np.float16))
    example = torch.zeros(1, 1, 28), torch.zeros(2, 1, 160)
    names = {"input_names": ["row", "state"], "output_names": ["clean", "next_state"]}
    torch.onnx.export(model, example, str(HERE / "denoiser.onnx"), **names, opset_version=17, dynamo=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=[*MODELS, "denoiser"])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()
    (images, labels), (test_images, test_labels) = split(args.data, "train"), split(args.data, "t10k")
    np.savez_compressed(HERE / "calibration.npz", images=images[:640])
    np.savez_compressed(HERE / "test.npz", images=test_images[:1000], labels=test_labels[:1000])
    for name in args.models:
        torch.manual_seed(0)
        if name == "denoiser":
            write_denoiser(images)
            continue
        build, epochs = MODELS[name]
        model = build()
        train(model, torch.from_numpy(images), torch.from_numpy(labels), epochs)
        with torch.no_grad():
            guesses = torch.cat([model(batch).argmax(1) for batch in torch.from_numpy(test_images).split(500)])
        print(f"{name}: {100 * (guesses.numpy() == test_labels).mean():.1f}% of the test set")
        torch.onnx.export(
            model,
            (torch.zeros(1, 1, 28, 28),),
            str(HERE / f"{name}.onnx"),
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main()
