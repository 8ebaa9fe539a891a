"""`python -m benchmarks.hybrid`: a hybrid's prefill and decoding, beside transformers."""

import tempfile
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Annotated, Any

import numpy as np
from typer import Option

import jaxloop
from jaxloop.commands.app import run_alone
from jaxloop.utils.terminal import print_figures

_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_CASES = (1, 512), (16, 64)  # prompts, and the tokens of each
_DECODED = 16


def command(layers: Annotated[int, Option(metavar="N", min=4, help="The depth.")] = 24) -> None:
    """Time a hybrid with random weights in float32. Each figure is a second call, so is warm."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=layers, **_SHAPE)
    theirs = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = jaxloop.load(folder, dtype="float32")

    def their_replies(prompts: np.ndarray, token_limit: int) -> Any:
        ids = theirs.generate(torch.tensor(prompts), max_new_tokens=token_limit, do_sample=False)
        return ids[:, prompts.shape[1] :].tolist()

    def our_replies(prompts: np.ndarray, token_limit: int) -> Any:
        return jaxloop.generate(ours, prompts.tolist(), max_new_tokens=token_limit)

    rows = []
    for count, length in _CASES:
        prompts = np.random.default_rng(0).integers(0, config.vocab_size, (count, length))
        sides = (partial(replies, prompts) for replies in (our_replies, their_replies))
        (*own, own_replies), (*peer, peer_replies) = map(_timed, sides)
        equal = f"{sum(a == b for a, b in zip(own_replies, peer_replies, strict=True))} of {count}"
        works = f"Prefill, {count} x {length}", f"Decoding, batch {count}, a token"
        for work, a, b in zip(works, own, peer, strict=True):
            rows.append([work, f"{1000 * a:,.0f} ms", f"{1000 * b:,.0f} ms", f"{b / a:.2f}", equal])
    print_figures(["work", "jaxloop", "transformers", "times", "equal replies"], [rows])


def _timed(replies: Callable[[int], Any]) -> tuple[float, float, Any]:
    """The seconds of the prefill, those of each further token, and the replies."""
    seconds = []
    for token_limit in (1, 1, 1 + _DECODED, 1 + _DECODED):
        started, found = perf_counter(), replies(token_limit)
        seconds.append(perf_counter() - started)
    return seconds[1], (seconds[3] - seconds[1]) / _DECODED, found


if __name__ == "__main__":
    run_alone(command, "python -m benchmarks.hybrid", "")
