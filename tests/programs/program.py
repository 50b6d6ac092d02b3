"""A training program as plain data, and how a seed chooses one."""

import random
from dataclasses import dataclass, field, fields, replace


def option(*choices):
    """The first choice is the default, and the simplest. One that is listed twice is twice as likely."""
    return field(default=choices[0], metadata={"choices": choices})


def sometimes(*choices, odds=2):
    """An option that is off `odds` times for each time that it is on."""
    return option(*[None] * odds * len(choices), *choices)


# Workers and servers. Every shape costs a pool of processes.
JOBS = ((2, 1), (3, 0), (1, 0))


@dataclass(frozen=True, repr=False)
class Program:
    """Its `repr` is the code that builds it, with only the options in use. `seed` also picks the data."""

    seed: int
    job: tuple = option(*JOBS, *JOBS[:2] * 2)
    epochs: int = option(1, 2, 2, 3)
    resume_as: tuple | None = sometimes(*JOBS, odds=3)
    save: str = option("between epochs", "within an epoch")

    # The model.
    unused: bool | None = sometimes(True)  # a layer that no sample reaches
    branch: bool | None = sometimes(True)  # a layer that only some samples reach, so that ranks may skip it
    shared: bool | None = sometimes(True)  # one weight in two layers
    norm: str | None = sometimes("plain", "subclass")
    checkpoint: str | None = sometimes("reentrant", "non-reentrant")
    losses: str | None = sometimes("summed", "two passes", "gradient penalty")

    # Its table.
    table: str | None = sometimes("embedding", "embedding", "bag sum", "bag mean", "bag max", odds=1)
    table_optimizer: str = option("sgd", "sgd", "adagrad", "adam")
    rescale_grad: bool | None = sometimes(True, odds=3)  # by 1 / size, in place of reduce="mean"
    growing: bool | None = sometimes(True, odds=3)
    frozen: str | None = sometimes("itself", "by its parent", "for one epoch", odds=3)
    sparse_ids: bool | None = sometimes(True)  # only some samples have ids, so that ranks may skip the lookup
    two_lookups: bool | None = sometimes(True, odds=3)

    # The data. The script cuts "equal" and "unequal" shares. Under "join", some ranks run out early.
    data: str = option("equal", "feed", "feed", "feed", "unequal", "join")
    weighted: bool | None = sometimes(True)  # the loss is a mean over tokens, of which samples have 0 to 3
    pad: bool | None = sometimes(True, odds=1)
    loop: str | None = sometimes("set_epoch", "as_loader", odds=1)
    takes_len: bool | None = sometimes(True)  # the loop takes len(feed) batches, and never sees the end
    fetch: str | None = sometimes("a step's batches", "one ahead")
    drops: bool | None = sometimes(True, odds=4)  # collate_fn leaves samples out

    # The step.
    optimizer: str = option("sgd", "sgd", "momentum", "momentum", "adam", "adamw", "rmsprop", "adagrad")
    two_groups: bool | None = sometimes(True)
    scheduler: str | None = sometimes("exponential", "cosine", "lambda")
    shard: bool | None = sometimes(True)
    small_buckets: bool | None = sometimes(True, odds=1)
    accumulate: int = option(1, 1, 2, 3)
    no_sync: str | None = option(None, None, "but the last", "but the last", "always")
    scaler: bool | None = sometimes(True)
    overflow: str | None = option(None, "loss", "loss", "table")
    clip: str | None = sometimes("2-norm", "2-norm", "inf-norm", "torch's")
    hook: str | None = sometimes("before wrapping", "after wrapping", "post-accumulate", "edit", odds=3)
    by_hand: bool | None = sometimes(True, odds=7)  # `.grad` is set from torch.autograd.grad
    zero_grad: str = option("optimizer", "optimizer", "model", "to zeros")
    discards: bool | None = sometimes(True, odds=7)  # a backward pass is thrown away before each step

    def __repr__(self):
        return f"Program({', '.join(f'{name}={getattr(self, name)!r}' for name in ['seed', *self.in_use()])})"

    def in_use(self):
        return [each.name for each in _OPTIONS if getattr(self, each.name) != each.default]

    def without(self, *names):
        return replace(self, **{each.name: each.default for each in _OPTIONS if each.name in names})

    def random(self, purpose):
        return random.Random(f"{self.seed} {purpose}")


_OPTIONS = fields(Program)[1:]


def draw(seed):
    """Each option has its own generator, so a new option leaves a seed's other choices as they were."""
    chooser = Program(seed)
    choices = {each.name: chooser.random(each.name).choice(each.metadata["choices"]) for each in _OPTIONS}
    return make_sensible(Program(seed, **choices))


def make_sensible(program):
    """Turns off the options that mean nothing beside the others, or whose outcome cannot be judged."""
    while (simpler := program.without(*_senseless(program))) != program:
        program = simpler
    return program


def _senseless(p):
    if not p.table:
        yield from ("table_optimizer", "rescale_grad", "growing", "frozen", "sparse_ids", "two_lookups")
    if p.table == "bag max" and p.table_optimizer == "adam":
        yield "table_optimizer"  # torch has no sparse gradient for it
    if p.data != "feed":
        yield from ("pad", "loop", "takes_len", "drops")
    if p.data == "unequal" and not p.weighted:
        yield "data"
    if not p.scaler or (p.overflow == "table" and not p.table):
        yield "overflow"
    if not p.resume_as or p.data == "join" or p.fetch == "one ahead":
        yield "save"  # a checkpoint would count the batch that was fetched ahead as done
    if not p.loop or (p.loop == "as_loader" and p.resume_as and p.save == "between epochs"):
        yield "takes_len"  # nothing would tell the feed that its epoch is over
    if p.checkpoint == "reentrant" and (p.by_hand or p.losses == "gradient penalty"):
        yield "checkpoint"  # torch refuses torch.autograd.grad through it
    if p.by_hand and p.accumulate > 1 and (p.weighted or p.data == "feed"):
        yield "accumulate"  # the script's own sum of batches cannot be weighted afterwards
    if p.clip == "torch's" and (p.by_hand or p.no_sync == "always"):
        yield "clip"  # it would clip the rank's own gradient, as asked
    if p.clip == "torch's" and p.shard and p.data == "join":
        yield "clip"  # refused, but a joined rank hears of that only when the others' processes end
    if p.zero_grad == "to zeros" and p.resume_as and (p.branch or p.sparse_ids):
        yield "zero_grad"  # a restart turns zeros into None, in one process too, and the reference has none
    if p.hook == "edit" and p.shard:
        yield "hook"  # the model has no `.grad` to edit
