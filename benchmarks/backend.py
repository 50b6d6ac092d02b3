"""Steps of DDP, FSDP2 and Hugging Face's Trainer on the "gradwire" backend beside Gloo. One thread a rank."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from benchmarks.harness import duration, in_turns, print_table, torch_gloo

WIDTH, HEADS, LAYERS, BATCH, TOKENS = 384, 6, 4, 2, 32
STEPS_PER_TURN = 4

Results = dict[str, tuple[float, float]]  # by backend: the seconds of a step, and the last loss


@contextmanager
def torch_gradwire() -> Iterator[None]:
    gw.init_process_group()
    try:
        yield
    finally:
        dist.destroy_process_group()


class Training:
    """Calling it takes a step of a small transformer."""

    def __init__(self, kind: str, group: dist.ProcessGroup) -> None:
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        layers = [
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)
        ]
        self._model: nn.Module = nn.Sequential(*layers)
        if kind == "ddp":
            self._model = nn.parallel.DistributedDataParallel(
                self._model, process_group=group, gradient_as_bucket_view=True
            )
        else:
            mesh = dist.DeviceMesh.from_group(group, "cpu")
            for part in (*layers, self._model):
                fully_shard(part, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-4, fused=True)
        self._inputs = torch.randn(BATCH, TOKENS, WIDTH, generator=torch.Generator().manual_seed(gw.rank()))

    def __call__(self) -> None:
        self._optimizer.zero_grad()
        self.loss = nn.functional.mse_loss(self._model(self._inputs), self._inputs.flip(1))
        self.loss.backward()
        self._optimizer.step()


def measure_loop(kind: str, turns: int) -> Results:
    with torch_gradwire():
        groups = {"gloo": dist.new_group(backend="gloo"), "gradwire": dist.group.WORLD}
        trainings = {name: Training(kind, group) for name, group in groups.items()}
        times = in_turns(trainings, calls=STEPS_PER_TURN, turns=turns, between=gw.barrier)
    return {name: (times[name], trainings[name].loss.item()) for name in groups}


def run_trainer() -> tuple[float, float]:
    """A whole run of a small GPT-2, with Trainer's defaults. Its first steps are not timed."""
    import transformers

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            ends.append(time.perf_counter())

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=1024,
        n_positions=TOKENS,
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        bos_token_id=0,
        eos_token_id=0,
    )
    texts = torch.randint(1024, ((3 + STEPS_PER_TURN) * BATCH * gw.size(), TOKENS))
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            options,
            train_dataset=[{"input_ids": ids, "labels": ids} for ids in texts],
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    if not isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel):
        raise RuntimeError("Trainer did not train with DDP")
    return statistics.mean(end - start for start, end in pairwise(ends[2:])), loss


def measure_trainer(turns: int) -> Results:
    """Trainer uses the default group, so that is made anew for each turn."""
    runs: dict[str, list[tuple[float, float]]] = {"gloo": [], "gradwire": []}
    for _ in range(turns):
        for name, default_group in zip(runs, (torch_gloo, torch_gradwire), strict=True):
            with default_group():
                runs[name].append(run_trainer())
    return {name: (statistics.median(step for step, _ in each), each[-1][1]) for name, each in runs.items()}


def measure(kinds: list[str], turns: int) -> dict[str, Results]:
    torch.set_num_threads(1)
    return {
        kind: measure_trainer(turns) if kind == "trainer" else measure_loop(kind, turns) for kind in kinds
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["ddp", "fsdp2", "trainer"]
    parser.add_argument("kinds", nargs="*", default=kinds, help=", ".join(kinds))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(kinds):
        parser.error(f"choose among {', '.join(kinds)}, not {', '.join(unknown)}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rows = []
    for kind, results in gw.run(lambda: measure(args.kinds, args.turns), workers=args.workers)[0].items():
        (gloo_s, gloo_loss), (our_s, our_loss) = results["gloo"], results["gradwire"]
        rows.append(
            [
                kind,
                duration(gloo_s),
                duration(our_s),
                f"{gloo_s / our_s:.2f}x",
                f"{gloo_loss:.6f}",
                f"{our_loss:.6f}",
            ]
        )
    print_table(["Step", "Gloo", "gradwire", "Speed", "Loss on Gloo", "Loss on gradwire"], rows)


if __name__ == "__main__":
    main()
