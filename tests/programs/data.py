"""A program's samples, and which of them make each batch. Nothing here uses gradwire."""

from itertools import islice

import torch
from torch.utils.data import default_collate

SAMPLES, TOKENS, WIDTH, ROWS = 40, 3, 4, 9


class Data:
    """Also the dataset of a program's feed."""

    def __init__(self, program):
        self.program, self.epoch = program, 0
        choose = program.random("sizes")
        self.batch_size = choose.randint(2, 7) if program.data == "feed" else 6
        self.length = choose.randint(self.batch_size + 1, 4 * self.batch_size)
        self.columns = _columns(program)
        can_drop = [at for at in range(self.length) if at % self.batch_size]  # no global batch is left empty
        self.dropped = {at for at in can_drop if program.drops and choose.random() < 0.4}

    def __len__(self):
        return self.length

    def __getitem__(self, position):
        sample = {name: column[self._index(position, self.epoch)] for name, column in self.columns.items()}
        return (sample, position not in self.dropped) if self.program.drops else sample

    def set_epoch(self, epoch):
        self.epoch = epoch

    def _index(self, position, epoch):
        return (position + 5 * epoch) % SAMPLES if self.program.loop == "set_epoch" else position

    def batch(self, indices):
        return {name: column[indices] for name, column in self.columns.items()}

    def save_point(self):
        """The epoch, and the steps taken in it, at which the first job saves and stops."""
        program, choose = self.program, self.program.random("save")
        if not program.resume_as:
            return None
        whole_steps = len(self.shares(0)) // program.accumulate
        if program.save == "within an epoch" and whole_steps:
            return choose.randrange(program.epochs), choose.randint(1, whole_steps)
        return choose.randint(1, max(program.epochs - 1, 1)), 0

    def shares(self, epoch, workers=1):
        """For each batch of the epoch, each rank's indices, or None for a rank that has run out."""
        program, size = self.program, self.batch_size
        if program.data == "feed":
            cuts = (range(at, min(at + size, self.length)) for at in range(0, self.length, size))
            return [[[self._index(at, epoch) for at in cut if at not in self.dropped]] for cut in cuts]
        choose, cutter = program.random(f"epoch {epoch}"), program.random(f"shares {epoch}")
        if program.data == "join":
            steps = self.steps_by_rank(workers)
            return [
                [
                    choose.sample(range(SAMPLES), choose.randint(1, 4) if program.weighted else 2)
                    if number < own * program.accumulate
                    else None
                    for own in steps
                ]
                for number in range(max(steps) * program.accumulate)
            ]
        batches = []
        for _ in range(self.length // size + 1):
            indices, cuts = choose.sample(range(SAMPLES), size), range(0, size + 1, size // workers)
            if program.data == "unequal":
                cuts = [0, *sorted(cutter.choices(range(size + 1), k=workers - 1)), size]
            batches.append([indices[cuts[rank] : cuts[rank + 1]] for rank in range(workers)])
        return batches

    def steps_by_rank(self, workers):
        """Under `join`, in every epoch."""
        choose = self.program.random("join")
        steps = [choose.randint(0, 3) for _ in range(workers)]
        steps[choose.randrange(workers)] += 1
        return steps


def collate_readable(samples):
    batch, is_readable = default_collate(samples)
    return {name: column[is_readable] for name, column in batch.items()}


def windows(batches, size):
    batches = iter(batches)
    while window := list(islice(batches, size)):
        yield window


def _columns(program):
    generator = torch.Generator().manual_seed(program.seed)

    def uniform(*shape):
        return torch.rand(SAMPLES, *shape, generator=generator, dtype=torch.float64)

    columns = {
        "inputs": 4 * uniform(TOKENS, WIDTH) - 2,
        "targets": 4 * uniform(TOKENS) - 2,
        "ids": (ROWS * uniform(TOKENS)).long(),
        "has_ids": uniform() < (0.4 if program.sparse_ids else 1),
        "takes_branch": uniform() < 0.3,
    }
    lengths, overflows = (0.6 + 3.4 * uniform()).long(), uniform() < (0.06 if program.overflow else 0)
    if program.norm and program.data == "join":
        lengths.clamp_(min=1)  # a joined rank would hear of the refusal only when the others' processes end
    columns["mask"] = torch.arange(TOKENS) < (
        lengths[:, None] if program.weighted else torch.full([SAMPLES, 1], TOKENS)
    )
    columns["gain"] = torch.where(overflows & (lengths > 0), torch.inf, 1.0)
    return columns
