"""What is measured, and the form of a result. It imports neither JAX nor torch."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from jaxloop import Config, Schedule

JOB = "counting job"


class Pass(NamedTuple):
    """One call of `generate` on random prompts, which never stop early."""

    name: str
    batch: int
    prompt: int
    new_tokens: int  # 1 for a prefill

    def prompts(self, config: Config) -> list[list[int]]:
        ids = np.random.default_rng(0).integers(config.vocab_size, size=(self.batch, self.prompt))
        return [list(map(int, row)) for row in ids]

    def checked(self, rows: list[list[int]]) -> list[list[int]]:
        """The rows of a batch that the reference scores: up to 8, spread from first to last."""
        indices = np.linspace(0, self.batch - 1, min(8, self.batch), dtype=int)
        return [rows[index] for index in indices]


@dataclass(frozen=True)
class Settings:
    model: str | None  # None for random weights that are never written
    config: Config
    schedule: Schedule
    dtype: str
    mesh: str
    layout: str
    platform: str
    batch: int
    repeats: int
    samples: int
    quantize: str | None = None

    @property
    def passes(self) -> list[Pass]:
        """The passes to time, from least memory to most. Decoding is centred on position 400."""
        tokens = 16 if self.platform == "cpu" else 64
        start = 400 - tokens // 2
        return [
            Pass("decode, batch 1", 1, start, tokens),
            Pass(f"prefill, {self.batch} x 192", self.batch, 192, 1),
            Pass(f"decode, batch {self.batch}", self.batch, start, tokens),
        ]

    @property
    def placing(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("dtype", "mesh", "layout", "quantize")}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def job_token_limits(self) -> dict[str, int]:
        return {"baseline": 6, str(self.schedule): 6, "cot": 96}


@dataclass
class Result:
    work: str
    side: str
    seconds: list[float]  # for each repeat; for decoding, of one token
    compile_seconds: float | None = None
    peak_bytes: int | None = None
    check: str = "-"
    agrees: bool = True
    replies: list[list[int]] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def cold_process(command: list[str], settings: Settings) -> tuple[float, int | None]:
    """The seconds of a command with an empty compilation cache and, on a CPU, its peak memory."""
    with tempfile.TemporaryDirectory() as cache:
        cold = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_ENABLE_COMPILATION_CACHE": "true"}
        started = perf_counter()
        ended = subprocess.run(command, env=os.environ | cold, capture_output=True, text=True)
        seconds = perf_counter() - started
    if ended.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{ended.stderr[-2000:]}")
    peak = resident_bytes(resource.RUSAGE_CHILDREN) if settings.platform == "cpu" else None
    return seconds, peak


def resident_bytes(who: int = resource.RUSAGE_SELF) -> int:
    """The most host memory that this process, or its largest child, has held."""
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
