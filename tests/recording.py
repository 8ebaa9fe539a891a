"""A stopwatch that also notes each program that `generate` runs."""

from typing import Any, NamedTuple

from jaxloop.generation.stopwatch import Stopwatch


class Call(NamedTuple):
    name: str
    program: Any
    lowered: Any
    rows: int
    capacity: int


class Recorder(Stopwatch):
    def __init__(self):
        super().__init__()
        self.calls, self.state = [], None

    def run(self, function, *arguments, **static):
        lowered = function.lower(*arguments, **static)
        self.state = super().run(function, *arguments, **static)
        shape = self.state.cache.mask.shape
        self.calls.append(Call(function.__name__, lowered.compile(), lowered, *shape))
        return self.state

    def named(self, name):
        return [call for call in self.calls if call.name == name]
