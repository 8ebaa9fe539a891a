"""What the tests of searches share: a teacher's answers, and a model with nothing to find."""

from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

from jaxloop.engine.requests import Likelihood
from tests import reference
from tests.eval.folders import records, write_rows


def prompts(rng, count=60):
    """Each ends in punctuation, so that no space is put before its answer."""
    return np.hstack([rng.integers(0, 94, (count, 5)), rng.integers(0, 15, (count, 1))])


def taught_by(teacher, checkpoint, folder, count):
    """Rows that are answered with the teacher's three greedy tokens, which are printable."""
    decode = Tokenizer.from_file(f"{checkpoint}/tokenizer.json").decode
    ids = prompts(np.random.default_rng(0), count * 100 // 3)
    for _ in range(3):
        ids = np.hstack([ids, reference.logits(teacher, ids)[:, -1:].argmax(-1)])
        ids = ids[ids[:, -1] < 94]
    ids = ids[:count].tolist()
    return write_rows(folder / "rows.jsonl", [(decode(r[:6]), decode(r[6:])) for r in ids]), ids


def mean_score(model, ids, rows, temperature=1):
    scores = [
        reference.log_probability(model, ids[at][:6], ids[at][6:], temperature) for at in rows
    ]
    return float(np.mean(scores))


class Luck:
    """Stands in for the model. No schedule is better, but each has its own luck on each item.

    That luck is fixed, and sets both the score and whether the answer is right. So a winner that
    was chosen with any help from the held-out items would be confirmed too often.
    """

    def __init__(self, trial, seed, monkeypatch):
        self.trial, self.luck, self.records = trial, {}, []
        self.rng, self.runner = np.random.default_rng(seed), SimpleNamespace(model=0, batch_size=0)
        self.items = {tuple(prompt): id for id, (prompt, _) in trial.texts.items()}
        monkeypatch.setattr("eval.search.scorer.score_each", self.score_each)

    def of(self, schedule):
        if schedule not in self.luck:
            self.luck[schedule] = self.rng.normal(size=len(self.items))
        return self.luck[schedule]

    def score_each(self, _model, prompts, _answers, schedules, _size, temperatures):
        ids = [self.items[tuple(prompt)] for prompt in prompts]
        for schedule in schedules:
            scores = np.tile(self.of(schedule)[ids], (len(temperatures), 1))
            yield schedule, {row: Likelihood(own, False, 0) for row, own in enumerate(scores.T)}

    def compute_missing(self, _kind, wanted, compute, _advance=None):
        list(compute(list(wanted.values())))

    def fill(self, experiment):
        ids = [item.id for item in experiment.items(None)]
        for name, schedule in (cell.method for cell in experiment.cells):
            self.records += records(name, 1 * (self.of(schedule)[ids] > 0), [1] * len(ids))
