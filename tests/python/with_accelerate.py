"""What one rank sees under Accelerate and the transformers Trainer, with ringfeed and without."""

import os
import random
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils import data

import ringfeed
from harness import npy_spec
from torch_data import Made, Stream
from trainer_rank import counting

DOCS = Path(__file__).parents[2] / "docs" / "trainers.md"
UNEVEN = data.BatchSampler(data.SequentialSampler(range(23)), 3, False)

# The accelerator's settings, the dataset, and the loader's arguments.
CASES = {
    "shuffled": ({}, range(23), {"batch_size": 4, "shuffle": True}),
    "drop_last": ({}, range(23), {"batch_size": 4, "drop_last": True}),
    "split_batches": ({"split_batches": True}, range(23), {"batch_size": 4, "shuffle": True}),
    "uneven": ({"even_batches": False}, range(19), {"batch_size": 4}),
    "seedable": (
        {"use_seedable_sampler": True, "data_seed": 5},
        range(23),
        {"batch_size": 4, "shuffle": True, "persistent_workers": True},
    ),
    "batch_sampler": ({}, range(23), {"batch_sampler": UNEVEN}),
    "batches_as_indices": ({}, torch.arange(23), {"sampler": UNEVEN, "batch_size": None}),
    "dispatched": ({"dispatch_batches": True}, range(23), {"batch_size": 4, "shuffle": True}),
    "iterable": ({}, Stream(), {"batch_size": 4}),
    "iterable_on_each": ({"dispatch_batches": False}, Stream(), {"batch_size": 4}),
}


def accelerator_with(**settings):
    configuration = DataLoaderConfiguration(**settings)
    return Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)


def loop(accelerator, loader, pick=lambda batch: batch):
    """Each step's samples, and what the accelerator makes of the step."""
    steps = []
    for batch in loader:
        with accelerator.accumulate():
            step = {"samples": pick(batch).tolist(), "syncs": accelerator.sync_gradients}
        if accelerator.even_batches:
            step["gathered"] = accelerator.gather_for_metrics(step["samples"], True)
        steps.append(step)
    return steps


def compare(settings, dataset, arguments):
    """Two epochs and a resumed one, from torch's loader and from ringfeed's."""

    def run(kind, prepare):
        accelerator = accelerator_with(**settings)
        # Unless the generators are synced, the ranks now shuffle differently.
        torch.manual_seed(accelerator.process_index)
        # torch's own workers can deadlock when they are forked beside gloo's threads.
        alone = {"num_workers": 0, "persistent_workers": False}
        options = {"num_workers": 1, **arguments, **(alone if kind is data.DataLoader else {})}
        loader = prepare(accelerator, kind(dataset, **options))
        epochs = [loop(accelerator, loader), loop(accelerator, loader)]
        loader.set_epoch(7)
        rest = accelerator.skip_first_batches(loader, 1)
        rest = rest if kind is data.DataLoader else prepare(accelerator, rest)
        return [*epochs, loop(accelerator, rest)]

    return {
        "torch": run(data.DataLoader, Accelerator.prepare),
        **counting(lambda: run(ringfeed.DataLoader, ringfeed.prepare)),
    }


def train():
    accelerator = accelerator_with()
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1, bias=False)
    loader = data.DataLoader(range(24), 4, shuffle=True, num_workers=2)
    loader = ringfeed.prepare(accelerator, loader)
    # Neither way of preparing it again may shard it again.
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.8), ringfeed.prepare(accelerator, loader)
    )
    epochs = [[] for _ in range(4)]
    for seen in epochs:
        for batch in loader:
            seen += batch.tolist()
            with accelerator.accumulate(model):
                inputs = batch[:, None] / 16
                accelerator.backward((model(inputs) - 3 * inputs).square().mean())
                optimizer.step()
                optimizer.zero_grad()
    return {"epochs": epochs, "weight": model.module.weight.item()}


def draw(index):
    return torch.tensor([index, random.getrandbits(60)])


def seeded(socket):
    accelerator = accelerator_with(use_seedable_sampler=True, data_seed=99)

    def make():
        loader = ringfeed.DataLoader(Made(draw, 24), 4, True, num_workers=1, seed=3, socket=socket)
        return ringfeed.prepare(accelerator, loader)

    def rows(loader):
        return torch.cat(list(loader)).tolist()

    first, second = make(), make()
    epochs = [rows(first), rows(first)]
    second.set_epoch(1)
    again = rows(second)
    second.set_epoch(0)
    rest = rows(ringfeed.prepare(accelerator, accelerator.skip_first_batches(second, 1)))
    return {"epochs": epochs, "again": again, "rest": rest}


def sharded(make, pick=lambda batch: batch):
    accelerator = accelerator_with()
    loader = accelerator.prepare(ringfeed.prepare(accelerator, make()))
    epochs = [loop(accelerator, loader, pick), loop(accelerator, loader, pick)]
    loader.set_epoch(0)
    rest = accelerator.skip_first_batches(loader, 1)
    rests = [loop(accelerator, rest, pick)]
    rest.set_epoch(0)
    rests.append(loop(accelerator, ringfeed.prepare(accelerator, rest), pick))
    return {"epochs": epochs, "rests": rests, "length": len(loader)}


def with_the_trainer(kind, folder, checkpoint=None):
    """Two epochs of three steps, and an evaluation."""
    torch.manual_seed(0)
    configuration = transformers.GPT2Config(vocab_size=24, n_embd=8, n_layer=1, n_head=1)
    model, seen = transformers.GPT2LMHeadModel(configuration), []
    model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        dataloader_num_workers=int(kind is not transformers.Trainer),
        learning_rate=0.01,
        save_steps=4,
        disable_tqdm=True,
    )
    dataset = Made(lambda index: {"input_ids": [index] * 5, "labels": [index] * 5}, 24)
    trainer = kind(model, arguments, train_dataset=dataset, eval_dataset=dataset)
    trainer.train(checkpoint)
    return {"loss": trainer.evaluate()["eval_loss"], "seen": seen}


def documented_trainer():
    blocks = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
    (recipe,) = (block for block in blocks if "class RingfeedTrainer" in block)
    exec(recipe, names := {})
    return names["RingfeedTrainer"]


def report(folder):
    rank, other = int(os.environ["RANK"]), os.environ["OTHER_SOCKET"]
    (own := folder / str(rank)).mkdir()
    spec = npy_spec(own, {"size": 4}, {"x": np.arange(21)}, shuffle=True)
    sampler = data.DistributedSampler(range(22))
    workers = {"num_workers": 1}
    ranks = {"rank": rank, "world_size": 2}
    ours, output = documented_trainer(), folder / "ours"
    return {
        **{name: compare(*case) for name, case in CASES.items()},
        "train": counting(train),
        "seeded": counting(lambda: seeded(other), other),
        "rank": counting(
            lambda: sharded(lambda: ringfeed.DataLoader(range(21), 4, True, **workers, **ranks))
        ),
        "sampler": counting(
            lambda: sharded(lambda: data.DataLoader(range(22), 4, sampler=sampler, **workers))
        ),
        "spec": counting(lambda: sharded(lambda: ringfeed.Loader(spec), lambda batch: batch["x"])),
        "plain trainer": with_the_trainer(transformers.Trainer, folder / "plain"),
        "trainer": counting(lambda: with_the_trainer(ours, output)),
        "resumed": counting(lambda: with_the_trainer(ours, output, str(output / "checkpoint-4"))),
    }
