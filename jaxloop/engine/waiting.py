"""The requests that wait, in the order in which they are to be admitted. It has no JAX in it."""

from collections import Counter, deque
from collections.abc import Iterable

from jaxloop.engine.sequences import Sequence


class Waiting:
    """First come, first served, unless the requests have clients, which then take turns."""

    def __init__(self) -> None:
        self.queue: deque[Sequence] = deque()
        self._paused: dict[int | None, deque[Sequence]] = {}  # by their client
        self.has_clients = False
        self._admitted = 0
        self._latest: dict[int | None, int] = {}  # by client, the number of its last admission

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        self.has_clients |= sequence.client is not None
        queue = self._paused.get(sequence.client, self.queue)
        queue.insert(0 if first else len(queue), sequence)

    def drop(self, id: int) -> None:
        for queue in (self.queue, *self._paused.values()):
            for sequence in [sequence for sequence in queue if sequence.id == id]:
                queue.remove(sequence)

    def admit(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        self._admitted += 1
        self._latest[sequence.client] = self._admitted

    def next_of(self, schedule: int) -> Sequence | None:
        return next((sequence for sequence in self.queue if sequence.schedule == schedule), None)

    def is_paused(self, sequence: Sequence) -> bool:
        return sequence.client in self._paused

    def pause(self, client: int) -> None:
        own = self._paused.setdefault(client, deque())
        own.extend(sequence for sequence in self.queue if sequence.client == client)
        self.queue = deque(sequence for sequence in self.queue if sequence.client != client)

    def resume(self, client: int) -> None:
        self.queue.extend(self._paused.pop(client, ()))

    def take_turns(self, running: Iterable[Sequence]) -> None:
        """Put first the requests whose clients would have fewest running, and waited longest."""
        if self.has_clients:
            counts = Counter(sequence.client for sequence in running)
            turns = {}
            for sequence in self.queue:
                turns[sequence] = counts[sequence.client], self._latest.get(sequence.client, 0)
                counts[sequence.client] += 1
            self.queue = deque(sorted(self.queue, key=turns.__getitem__))
            self._latest = {client: self._latest.get(client, 0) for client in counts}
