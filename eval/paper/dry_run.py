"""What `--dry-run` needs where there is only a config.json, and no device."""

import logging
import math
import string
from collections import Counter
from collections.abc import Iterable
from typing import Any

from jax.typing import DTypeLike

from eval.experiment import Experiment
from eval.methods import Cell
from jaxloop import Config
from jaxloop.checkpoint.source import TOKENIZER, Source
from jaxloop.devices import backend
from jaxloop.devices.published import published, usable_bytes
from jaxloop.engine.prefix_tree import new_tokens
from jaxloop.model.cost import Bound, Cost
from jaxloop.placement import Placement
from jaxloop.utils.options import parse_mesh
from jaxloop.utils.units import with_prefix

logger = logging.getLogger(__name__)


class LeastTime:
    """The least time of a run with these arguments, on a published device or a `mesh` of them."""

    def __init__(
        self,
        config: Config,
        device: str,
        batch_size: int | None = None,
        dtype: DTypeLike | None = None,
        mesh: str | None = None,
        quantize: str | None = None,
        layout: str | None = None,
    ) -> None:
        platform, gigabytes, rates = published(device)
        data, model = parse_mesh(mesh or "data=1")
        with backend.assuming(platform):
            placed = Placement.unplaced(config, dtype, layout, quantize)
            placed = placed.on_abstract_mesh(data, model)
            self._batch_size = batch_size or data * backend.hardware().most_rows
        self._bound = Bound(Cost(placed.abstract_model()), rates, placed.quantize, data, model)
        memory, weights = usable_bytes(platform, gigabytes), placed.weight_bytes()
        self._room = memory - weights if weights < memory else math.inf
        if weights >= memory:
            logger.warning(
                "The weights do not fit: they need %s of each %s, of which JAX may use %s. The "
                "times suppose that they do. Give --quantize, or a --mesh such as model=4.",
                with_prefix(weights, "B"),
                device,
                with_prefix(memory, "B"),
            )

    def of_cells(
        self, experiment: Experiment, cells: Iterable[Cell], batch_size: int | None = None
    ) -> float:
        """The seconds if every reply reaches its limit. A run takes one cell after another."""
        at_once = batch_size or self._batch_size
        return sum(
            self._bound.of_replies(
                cell.method.schedule,
                _unshared(experiment, cell),
                cell.token_limit,
                at_once,
                self._room,
            )
            for cell in cells
        )


def _unshared(experiment: Experiment, cell: Cell) -> Counter[range]:
    """The positions in each prompt that are left to read, if shared prefixes are read once."""
    items = experiment.items(cell.length)
    requests = (experiment.prompter.encoded(cell.method.style, item) for item in items)
    prompts = sorted((request.prompts[0] for request in requests), key=list)
    pairs = zip(prompts, new_tokens(prompts), strict=True)
    return Counter(range(len(prompt) - new, len(prompt)) for prompt, new in pairs)


def stand_in_tokenizer(source: Source) -> Any:
    """None if the checkpoint has a tokenizer. Otherwise one that makes a token of each word."""
    if (source.of_tokenizer.folder / TOKENIZER).is_file():
        return None
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    logger.warning("%s has no %s, so each word counts as one token.", source.name, TOKENIZER)
    # Letters have ids of their own, so that the counting task's prompts differ.
    vocabulary = {word: index for index, word in enumerate(["word", *string.ascii_lowercase])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
