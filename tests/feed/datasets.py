"""Datasets for the tests. Workers, feeders and services all import them."""

import os
import random
import signal
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import torch

from gradwire.feed import Shards

Pair = namedtuple("Pair", "left right")


class Numbers:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


class Augmented(Numbers):
    def __getitem__(self, index):
        draws = [
            torch.rand(()).item(),
            np.random.rand(),
            np.random.randn(),
            random.random(),
            random.gauss(0, 1),
        ]
        return index, torch.tensor(draws)


class Seasonal(Numbers):
    """A sample shows the epoch that the dataset was told, and what `set_epoch` drew."""

    epoch, draw = -1, 0.0

    def set_epoch(self, epoch):
        self.epoch, self.draw = epoch, random.random()

    def __getitem__(self, index):
        return index, self.epoch, self.draw


class Logged(Numbers):
    """Appends each index that it loads to a file."""

    def __init__(self, size, log):
        super().__init__(size)
        self.log = Path(log)

    def __getitem__(self, index):
        with self.log.open("a") as file:
            file.write(f"{index}\n")
        return index


class Large(Numbers):
    def __init__(self, size, floats=1 << 17):
        super().__init__(size)
        self.floats = floats

    def __getitem__(self, index):
        return torch.full((self.floats,), float(index)), index


class Faulty(Numbers):
    """Raises at one sample, or sends its own process a signal: each time, or once if given a `mark` file."""

    def __init__(self, size, culprit, signal_number=None, mark=None):
        super().__init__(size)
        self.culprit, self.signal_number, self.mark = culprit, signal_number, mark

    def __getitem__(self, index):
        if index == self.culprit and self._is_due():
            if self.signal_number is None:
                raise OSError(f"image {index} is truncated")
            os.kill(os.getpid(), self.signal_number)
        return index

    def _is_due(self):
        if self.mark is None:
            return True
        try:
            os.symlink(str(os.getpid()), self.mark)
        except FileExistsError:
            return False
        return True


class FaultyInBulk(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Hanging(Faulty):
    """Sleeps for ever at one sample."""

    def __getitem__(self, index):
        if index == self.culprit and self._is_due():
            time.sleep(1e6)
        return index


class Mixed(Numbers):
    def __getitem__(self, index):
        return {
            "index": index,
            "name": f"sample {index}",
            "half": torch.full((2,), index, dtype=torch.bfloat16),
            "pair": Pair(np.full(3, index, np.int16), index / 2),
        }


class Sleepy(Numbers):
    def __getitem__(self, index):
        time.sleep(0.002)
        return index


class Digits(Numbers):
    """Shaped like MNIST. Every pixel holds the index."""

    def __getitem__(self, index):
        return torch.full((1, 28, 28), float(index)), index % 10


def count_to(length):
    yield from ((length, offset) for offset in range(length))


def jitter(record):
    return *record, torch.rand(()).item()


def augmented():
    return Augmented(97)


def mixed():
    return Mixed(10)


def large():
    return Large(24)


def sharded():
    return Shards([5, 0, 17, 3, 9], count_to, transform=jitter)


def raising():
    return Faulty(20, 13)


def deadly():
    return Faulty(20, 13, signal.SIGKILL)


def digits():
    return Digits(6403)


def overflowing_labels():
    return [(torch.zeros(1, 28, 28), 200 if index == 9 else index) for index in range(16)]


def as_lists(samples):
    return [list(column) for column in zip(*samples, strict=True)]
