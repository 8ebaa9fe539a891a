"""`python -m benchmarks.training`: a LoRA's update through a loop, beside transformers and PEFT."""

import json
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Annotated

import numpy as np
from typer import Argument, Option

import jaxloop
from jaxloop.commands.app import run_alone
from jaxloop.schedule import RANK
from jaxloop.training.curriculum import in_epochs
from jaxloop.training.examples import Pair
from jaxloop.utils.sizes import in_slices
from jaxloop.utils.terminal import print_figures

_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
_IGNORED = -100  # as a label


def command(
    model: Annotated[str, Argument(metavar="SOURCE")],
    solutions: Annotated[Path, Option(metavar="FILE", help="Rows in GSM8K's JSON Lines.")],
    loop: Annotated[str, Option(metavar="SCHEDULE")] = "block:40%:60%x2",
    updates: Annotated[int, Option(metavar="N", min=2, help="All but the first are timed.")] = 5,
    items: Annotated[int, Option(metavar="N", min=1, help="In an update.")] = 8,
) -> None:
    """Both sides take the same batches in float32, and start with the same loss."""
    encode, count = jaxloop.load_tokenizer(model).encode, updates * items
    rows = map(json.loads, solutions.read_text().splitlines()[:count])
    random = np.random.default_rng(0).integers(1000, size=(count, 2, 32)).tolist()
    works: dict[str, list[Pair]] = {
        f"{items} x 64 random tokens": [(prompt, end) for prompt, end in random],
        f"{items} worked solutions": [(encode(r["question"]), encode(r["answer"])) for r in rows],
    }
    ours = [_ours(model, loop, pairs, items) for pairs in works.values()]
    table = []
    for (work, pairs), (seconds, loss) in zip(works.items(), ours, strict=True):
        their_seconds, their_loss = _theirs(model, loop, pairs, items)
        times = f"{seconds:.2f} s", f"{their_seconds:.2f} s", f"{their_seconds / seconds:.2f}"
        table.append([work, *times, f"{loss:.4f} and {their_loss:.4f}"])
    print_figures(["an update of", "jaxloop", "PEFT", "ratio", "first losses"], [table])


def _ours(name: str, loop: str, pairs: list[Pair], items: int) -> tuple[float, float]:
    """The mean seconds of an update, with any later compilation, and the first loss."""
    marks = []
    jaxloop.train(
        jaxloop.load(name),
        loop,
        pairs,
        updates=len(pairs) // items,
        update_items=items,
        on_update=lambda _, metrics: marks.append((perf_counter(), metrics["loss"])),
    )
    return fmean(np.diff([time for time, _ in marks])), marks[0][1]


def _theirs(name: str, loop: str, pairs: list[Pair], items: int) -> tuple[float, float]:
    import peft
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    from benchmarks.peer import repeated

    plain = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    schedule = jaxloop.Schedule.parse(loop, plain.config.num_hidden_layers)
    layers = list(schedule.repeated_layers)
    lora = peft.LoraConfig(r=RANK, target_modules=_PROJECTIONS, layers_to_transform=layers)
    model = repeated(peft.inject_adapter_in_model(lora, plain), schedule.path)
    trained = [tensor for name, tensor in plain.named_parameters() if "lora" in name]
    optimizer = torch.optim.AdamW(trained, 0.002, weight_decay=0)
    order = in_epochs(len(pairs), [0])
    marks = []
    for batch in in_slices((pairs[next(order)] for _ in pairs), items):
        rows = [torch.tensor(prompt + end) for prompt, end in batch]
        labels = [torch.tensor([_IGNORED] * len(prompt) + end) for prompt, end in batch]
        # Padding is on the right, where a causal model needs no mask.
        ids, targets = pad_sequence(rows, True), pad_sequence(labels, True, _IGNORED)
        loss = model(ids, labels=targets, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        marks.append((perf_counter(), loss.item()))
    return fmean(np.diff([time for time, _ in marks])), marks[0][1]


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.training", "")
