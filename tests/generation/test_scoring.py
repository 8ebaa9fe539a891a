import chex
import numpy as np
import pytest

from jaxloop import InputError, score
from tests import reference
from tests.checkpoints import random_prompts


@pytest.mark.parametrize("batch_size", [None, 1])
def test_scores_are_transformers_log_probabilities(saved, model, batch_size):
    prompts, continuations = random_prompts(1, 40, 3, 5), random_prompts(15, 1, 20, 0)
    theirs = reference.load(saved(), reference.PATHS["model:x2"])
    pairs = zip(prompts, continuations, strict=True)
    expected = [float(reference.log_probability(theirs, *pair)) for pair in pairs]
    ours = score(model, prompts, continuations, schedule="model:x2", batch_size=batch_size)
    chex.assert_trees_all_close(np.array(ours), np.array(expected), rtol=1e-4)


@pytest.mark.parametrize(
    ("prompts", "continuations", "message"),
    [
        ([[1], [2]], [[3]], "2 prompts but 1 continuations"),
        ([[]], [[3]], "is empty"),
        ([[1]], ["7"], "list of token ids"),
        ([[1] * 2048], [[3, 3]], "limit of 2048"),
    ],
)
def test_bad_requests_are_refused(model, prompts, continuations, message):
    with pytest.raises(InputError, match=message):
        score(model, prompts, continuations)
