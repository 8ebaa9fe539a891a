"""The default search on counting: jaxloop with and without dropping, and a transformers loop."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from time import perf_counter

from benchmarks.work import Result, Settings, resident_bytes
from eval.search.candidates import Space
from eval.search.evidence import PLAIN, ScoreTable
from eval.store.entries import Scores
from eval.store.folder import RunFolder
from eval.tasks.counting import Counting
from jaxloop import Schedule

SWEEP = "the search"
_LENGTH = 30
_SAMPLED = 16  # the candidates that the peer is timed on
_TOLERANCE = {"float32": 0.01, "bfloat16": 2.0, "int8": 2.0, "int4": 8.0}  # nats


def ours(settings: Settings, folder: Path) -> Iterator[Result]:
    """Time jaxloop's two sweeps, with compilation and the run folder's writes but not loading."""
    import jax

    from eval.search.scorer import opened
    from eval.search.sweep import search
    from eval.search.trial import Trial

    assert settings.model is not None
    trial = Trial.prepare(Counting([_LENGTH], 2 * settings.samples), settings.model)
    (folder / "pairs.json").write_text(json.dumps([trial.search, *trial.pairs(trial.search)]))
    candidates = _default_schedules(settings)
    for side, exact in (("jaxloop", False), ("jaxloop, exact", True)):
        with opened(trial, "sweep", folder / side, None, settings.placing) as scorer:
            jax.block_until_ready(scorer.run.runner.model)
            jax.clear_caches()
            started = perf_counter()
            winner = search(scorer, candidates, exact=exact)
            result = Result(SWEEP, side, [perf_counter() - started], None, resident_bytes())
        if not exact:
            early = str(winner)
            result.check = f"{len(candidates)} candidates; {winner} wins"
        else:
            means = {name: scorer.table.mean(name, trial.search) for name in map(str, candidates)}
            gain = means[str(winner)] - scorer.table.mean(PLAIN, trial.search)
            rank = 1 + sum(mean > means[early] for mean in means.values())
            result.check = (
                f"{winner} wins by {gain:.3f} nats; {early} has rank {rank}, "
                f"{means[str(winner)] - means[early]:.3f} below"
            )
        yield result


def peer(settings: Settings, folder: Path) -> Iterator[Result]:
    """Estimate transformers' time for the exact sweep, at the best of three batch sizes.

    It times a random sample of the candidates, and scales that to all of them by their steps.
    """
    import torch

    from benchmarks.peer import Peer, repeated

    plain = Peer(settings, compiled=False).plain
    table = _exact_scores(folder)
    ids, prompts, answers = json.loads((folder / "pairs.json").read_text())
    rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    width, last = max(map(len, rows)), max(map(len, answers))
    tokens = torch.tensor([[-1] * (width - len(row)) + row for row in rows], device=plain.device)
    padded_answers = [[-1] * (last - len(answer)) + answer for answer in answers]
    targets = torch.tensor(padded_answers, device=plain.device)

    def timed(path: tuple[int, ...], batch: int) -> tuple[float, list[float]]:
        model = repeated(plain, path)
        scores: list[float] = []
        started = perf_counter()
        for part, wanted in zip(tokens[:, :-1].split(batch), targets.split(batch), strict=True):
            logits = model(
                part.clamp(min=0), (part >= 0).long(), logits_to_keep=last, use_cache=False
            ).logits.float()
            by_token = logits.log_softmax(-1).gather(-1, wanted.clamp(min=0)[..., None])[..., 0]
            scores += (by_token * (wanted >= 0)).sum(1).tolist()
        return perf_counter() - started, scores

    schedules = _default_schedules(settings)
    batch = min((len(rows), 16, 8), key=lambda size: timed(schedules[0].path, size)[0])
    sample = random.Random(0).sample(schedules, min(_SAMPLED, len(schedules)))
    spent = 0.0
    gap = 0.0
    for schedule in sample:
        seconds, scores = timed(schedule.path, batch)
        spent += seconds
        gap = max(gap, abs(fmean(scores) - table.mean(str(schedule), ids)))
    all_steps = sum(len(schedule.path) for schedule in schedules)
    sampled_steps = sum(len(schedule.path) for schedule in sample)
    whole = spent * all_steps / sampled_steps
    check = f"from {len(sample)} candidates in batches of {batch}; scores within {gap:.1g}"
    agrees = gap <= _TOLERANCE[settings.quantize or settings.dtype]
    yield Result(SWEEP, "transformers, eager", [whole], None, resident_bytes(), check, agrees)


def _default_schedules(settings: Settings) -> list[Schedule]:
    return [candidate.schedule for candidate in Space().candidates(settings.config.num_layers)]


def _exact_scores(folder: Path) -> ScoreTable:
    return ScoreTable(RunFolder(folder / "jaxloop, exact").read(Scores))
