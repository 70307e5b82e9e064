"""What the examples share: the data, a model, and starting the ranks.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository).
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import distlog


def load():
    """Training and validation sets. The second has 359 rows, so every sampler has to pad it."""
    from sklearn.datasets import load_digits  # the language model runs without it

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]
    return TensorDataset(images[359:], labels[359:]), TensorDataset(images[:359], labels[:359])


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(32 * 4 * 4, 10),
    )


def start_ranks():
    """NCCL where every rank has a GPU, else gloo. Returns this rank's device."""
    if torch.cuda.device_count() < distlog.world_size():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", distlog.local_rank())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device
