"""What one rank sees under Lightning."""

import os

import lightning
import torch

import ringfeed
from trainer_rank import counting


class Line(lightning.LightningModule):
    """Learns to multiply by three."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.epochs = []

    def on_train_epoch_start(self):
        self.epochs.append([])

    def training_step(self, batch):
        self.epochs[-1] += batch.tolist()
        return ((self.weight - 3) * batch / 16).square().mean()

    def predict_step(self, batch):
        return batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


class FromHook(Line):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make()


def trainer_with(**settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet, **settings
    )


def fit(model, loader=None, **settings):
    trainer = trainer_with(**settings)
    trainer.fit(model, loader)
    used = trainer.train_dataloader
    return {
        "epochs": model.epochs,
        "weight": model.weight.item(),
        "kept": [type(used.sampler).__name__, used.seed, str(used.device)],
    }


def refusal(model):
    try:
        fit(model)
    except ringfeed.SpecError as error:
        return str(error)


def report():
    socket = os.environ["OTHER_SOCKET"]
    ranks = {"rank": int(os.environ["RANK"]), "world_size": 2}

    def make(count=24, **more):
        options = {"num_workers": 1, "seed": 3, "device": "cpu", "socket": socket}
        return ringfeed.DataLoader(range(count), 4, shuffle=True, **options, **more)

    own = FromHook(lambda: make(21, **ranks))
    return {
        "argument": counting(lambda: fit(Line(), make()), socket),
        "hook": counting(lambda: fit(FromHook(make)), socket),
        "rank": counting(lambda: fit(own, use_distributed_sampler=False), socket),
        "predict": counting(lambda: trainer_with().predict(Line(), make(21)), socket),
        "twice": refusal(own),
    }
