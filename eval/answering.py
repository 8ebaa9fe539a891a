"""One batch of items under one method -> their records."""

import hashlib
from collections.abc import Sequence
from typing import Any

from eval.experiment import Cell, Experiment
from eval.methods import VOTE
from eval.run_folder import Record
from eval.tasks import Item
from eval.tasks.matching import matcher
from jaxloop import Model, generate
from jaxloop.footprint import cache_bytes, flops
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.placement import Placement


def answer(
    experiment: Experiment,
    model: Model,
    cell: Cell,
    items: Sequence[Item],
    batch_size: int,
    stopwatch: Stopwatch,
) -> list[Record]:
    """Each batch reads its own shared prefix, so no method is timed on another's work."""
    method, voting, placement = cell.method, experiment.voting, Placement.of(model)
    prompts = [experiment.prompt(method.style, item) for item in items]
    encoded = list(map(experiment.chat.encode, prompts))
    replies = generate(
        model,
        [ids for ids in encoded for _ in range(cell.chains)],
        schedule=method.schedule,
        max_new_tokens=cell.budget,
        temperature=voting.temperature if method.name == VOTE else None,
        seed=[_seed(voting.seed, item.id, chain) for item in items for chain in range(cell.chains)],
        batch_size=batch_size,
        stopwatch=stopwatch,
    )
    records, steps = [], len(method.schedule.path)
    for index, (item, prompt, ids) in enumerate(zip(items, prompts, encoded, strict=True)):
        own = replies[index * cell.chains : (index + 1) * cell.chains]
        chains = [_read(experiment, cell, reply) for reply in own]
        sizes = [(steps, len(ids), min(len(reply) + 1, cell.budget)) for reply in own]
        records.append(
            Record(
                **item._asdict(),
                method=method.name,
                prompt=prompt,
                **majority(chains, experiment.task.match),
                new_tokens=sum(map(len, own)),
                steps=steps,
                flops=sum(flops(model.config, *size) for size in sizes),
                cache_bytes=sum(cache_bytes(placement, *size) for size in sizes),
                chains=chains if method.name == VOTE else None,
            )
        )
    return records


def majority(chains: Sequence[dict[str, Any]], match: str) -> dict[str, Any]:
    """The first chain with the commonest valid answer, or the very first if none is valid."""
    valid = [chain for chain in chains if chain["prediction"] is not None]
    keys = [matcher(match).key(chain["prediction"]) for chain in valid]
    return valid[keys.index(max(keys, key=keys.count))] if valid else chains[0]


def _read(experiment: Experiment, cell: Cell, ids: list[int]) -> dict[str, Any]:
    reply, cut_off = experiment.chat.decode(ids), len(ids) == cell.budget
    return {
        "reply": reply,
        "prediction": experiment.task.read(reply, reasoning=cell.method.reasoning, cut_off=cut_off),
        "finish": "length" if cut_off else "stop",
    }


def _seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])
