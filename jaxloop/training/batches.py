"""Packs items into the batches of passes with a gradient, in few shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxloop.devices import backend
from jaxloop.devices.sharding import data_size
from jaxloop.engine.footprint import Footprint
from jaxloop.engine.logprobs import NO_READ, Read, reads_of
from jaxloop.engine.prefix_tree import Chunk, Packer, depth_first, new_tokens
from jaxloop.engine.requests import Text
from jaxloop.model import segments
from jaxloop.model.attention_kernels import RUN, ancestors_of_runs
from jaxloop.model.cost import Cost
from jaxloop.model.decoder import Model
from jaxloop.model.delta_rule import Segments
from jaxloop.model.tokenwise import require_tokenwise
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.training.memory import LOSS_ROWS, training_tokens
from jaxloop.utils.sizes import bucket, padded, round_up

Choices = Sequence[Text]  # an item: its right answer, and then any wrong ones
Shape = tuple[int, int]  # of a batch: the tokens and the reads of one replica


class Tree:
    """The prefix tree of some numbered texts, split between the replicas.

    Each replica gets a run of texts in depth-first order, with about as many distinct tokens.
    """

    def __init__(self, texts: Mapping[int, Text], replicas: int) -> None:
        self.texts = texts
        numbers = list(texts)
        tokens = [text.tokens for text in texts.values()]
        order = depth_first(tokens, 1)
        so_far = np.cumsum(new_tokens([tokens[index] for index in order]))  # distinct tokens
        self._runs: list[list[int]] = [[] for _ in range(replicas)]  # of the texts' numbers
        for index, count in zip(order, so_far, strict=True):
            replica = (count - 1) * replicas // so_far[-1]
            self._runs[replica].append(numbers[index])
        self.tokens = int(so_far[-1])
        # The targets, and the distinct tokens, of the replica that has most.
        self.reads = max(sum(len(texts[number].targets) for number in run) for run in self._runs)
        self.size = max(
            sum(new_tokens([texts[number].tokens for number in run])) for run in self._runs
        )

    def packed(self, size: int) -> tuple[Chunk, list[list[Read]]]:
        """The tree as one chunk of this size, and each replica's reads."""
        packers = [Packer(size) for _ in self._runs]
        reads: list[list[Read]] = [[] for _ in self._runs]
        for replica, run in enumerate(self._runs):
            for number in run:
                text = self.texts[number]
                indices = packers[replica].add(text.tokens)
                reads[replica] += reads_of(text, number, 0, indices)
        return Chunk.of(packers), reads


class TrainingBatch(NamedTuple):
    """A whole tree in one chunk, so that a gradient needs no KV cache."""

    chunk: Chunk
    reads: np.ndarray  # int32 [replicas, reads, the fields of `Read`]
    # For multiple choice, bool [items, texts an item], in the order of the texts' numbers. It marks
    # each item's real choices, with the right one first. An item with one text has no marks.
    choices: np.ndarray | None = None
    ancestors: np.ndarray | None = None  # for `attend_by_runs`, where attention cannot skip
    segments: Segments | None = None  # if the model has recurrent layers

    @classmethod
    def of(cls, tree: Tree, shape: Shape, longest: int) -> TrainingBatch:
        """The tree, padded to a shape. `longest` bounds the texts of all trees of that shape."""
        chunk, reads = tree.packed(shape[0])
        batch = cls(chunk, padded(reads, shape[1], NO_READ))
        if backend.hardware().skips_padding or shape[0] <= RUN:
            return batch
        return batch._replace(ancestors=ancestors_of_runs(chunk.ends, round_up(longest, 64)))


def training_batches(
    model: Model,
    schedule: Schedule,
    groups: Sequence[Sequence[Choices]],
    batch_size: int | None,
    *,
    free: int | None = None,
    programs: int = 1,
) -> list[list[TrainingBatch]]:
    """The batches of each group of items. A group is halved until its parts each fit one pass.

    `free` is the memory to plan for, and `programs` the number that each shape is compiled for.
    """
    require_tokenwise(model, schedule)
    replicas = data_size(model.mesh)
    all_items = [item for group in groups for item in group]
    width = max(map(len, all_items))  # the most texts of an item
    longest = max(len(text.tokens) for item in all_items for text in item)
    placement = Placement.of(model)
    free = free or Footprint(placement).free_bytes()
    most_tokens = training_tokens(placement, schedule, longest, free)

    def halved(items: Sequence[Choices]) -> list[Tree]:
        texts = {}  # by their places in a flattened array [items, width]
        for index, item in enumerate(items):
            for choice, text in enumerate(item):
                texts[index * width + choice] = text
        tree = Tree(texts, replicas)
        if len(items) == 1 or (
            len(texts) <= (batch_size or len(texts)) and tree.size <= most_tokens
        ):
            return [tree]
        return halved(items[: len(items) // 2]) + halved(items[len(items) // 2 :])

    trees_by_group = list(map(halved, groups))
    trees = [tree for of_group in trees_by_group for tree in of_group]
    most_items = 1 + max(max(tree.texts) for tree in trees) // width
    cost = Cost(model)
    a_token, a_read = 2 * cost.weight_flops(schedule.steps), 2 * cost.head_flops
    sharing = 1 if model.mesh is None else model.mesh.size // replicas

    def in_compilations(shape: Shape) -> float:
        flops = (shape[0] * a_token + shape[1] * a_read) / sharing
        return flops / (programs * backend.hardware().flops_to_compile)

    batches: dict[Tree, TrainingBatch] = {}
    for shape, alike in _in_shapes(sorted(trees, key=lambda tree: tree.size), in_compilations):
        longest = max(len(text.tokens) for tree in alike for text in tree.texts.values())
        batches |= {tree: TrainingBatch.of(tree, shape, longest) for tree in alike}
    if model.config.hybrid:
        batches = dict(zip(batches, _with_segments(list(batches.values())), strict=True))

    def with_choices(tree: Tree) -> TrainingBatch:
        if width == 1:
            return batches[tree]
        places = np.arange(most_items * width).reshape(most_items, width)
        present = np.isin(places, list(tree.texts))
        has_several = present[:, 1:2]
        return batches[tree]._replace(choices=present & has_several)

    return [list(map(with_choices, of_group)) for of_group in trees_by_group]


def _in_shapes(
    trees: list[Tree], cost: Callable[[Shape], float]
) -> Iterator[tuple[Shape, list[Tree]]]:
    """Trees, from the smallest, in classes that each get a shape.

    A class is split wherever the padding that this saves costs more than one compilation.
    """
    most_reads = np.maximum.accumulate([tree.reads for tree in trees]).tolist()
    # The shape of a class that would end at each tree.
    shapes = [
        (bucket(tree.size), _in_even_pieces(reads))
        for tree, reads in zip(trees, most_reads, strict=True)
    ]
    whole = cost(shapes[-1])
    savings = [count * (whole - cost(shape)) for count, shape in enumerate(shapes, 1)]
    if max(savings) < 1:
        yield shapes[-1], trees
    else:
        cut = 1 + int(np.argmax(savings))
        yield from _in_shapes(trees[:cut], cost)
        yield from _in_shapes(trees[cut:], cost)


def loss_pieces(reads: int) -> int:
    """The number of pieces in which the head takes so many reads."""
    return -(-reads // LOSS_ROWS)


def _in_even_pieces(reads: int) -> int:
    room = bucket(max(1, reads))
    return round_up(room, loss_pieces(room))


def _with_segments(batches: list[TrainingBatch]) -> list[TrainingBatch]:
    """The batches with their tables of segments. Chunks of one size get tables of one size."""
    plans = [
        [segments.plan(ends, {}, {}) for ends in batch.chunk.ends.tolist()] for batch in batches
    ]
    sizes: defaultdict[int, int] = defaultdict(int)
    for batch, rows in zip(batches, plans, strict=True):
        sizes[batch.chunk.ids.size] = max(sizes[batch.chunk.ids.size], *map(len, rows))
    return [
        batch._replace(segments=Segments.of(rows, bucket(sizes[batch.chunk.ids.size])))
        for batch, rows in zip(batches, plans, strict=True)
    ]
