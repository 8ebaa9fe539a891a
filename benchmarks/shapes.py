"""Random checkpoints at the shapes of Qwen2.5."""

import json
from collections.abc import Iterator
from pathlib import Path

from eval.methods import Style
from eval.tasks.counting import Counting
from jaxloop import Config
from jaxloop.utils.options import require_choice

# layers, hidden, intermediate, heads, key/value heads, vocabulary, tied
_QWEN = {
    "0.5B": (24, 896, 4864, 14, 2, 151936, True),
    "1.5B": (28, 1536, 8960, 12, 2, 151936, True),
    "3B": (36, 2048, 11008, 16, 2, 151936, True),
    "7B": (28, 3584, 18944, 28, 4, 152064, False),
    "14B": (48, 5120, 13824, 40, 8, 152064, False),
    "32B": (64, 5120, 27648, 40, 8, 152064, False),
    "72B": (80, 8192, 29568, 64, 8, 152064, False),
}
SHAPES = {
    name: Config(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=hidden // heads,
        tied_head=tied,
    )
    for name, (layers, hidden, intermediate, heads, kv_heads, vocab, tied) in _QWEN.items()
}
_TEMPLATE = "user\n{{ messages[0].content }}\nassistant\n"


def shape_named(name: str) -> Config:
    return SHAPES[require_choice("shape", name.upper(), (*SHAPES,))]


def save_random(config: Config, folder: Path) -> Iterator[None]:
    """Write a random checkpoint in bfloat16, and a tokenizer for it.

    The tokenizer has a token for each word of the counting prompts, and text for every id.
    """
    import torch
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

    theirs = Qwen2Config(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.num_kv_heads,
        max_position_embeddings=config.context_length,
        rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
        tie_word_embeddings=config.tied_head,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(theirs, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder, max_shard_size="5GB")

    words = ByteLevelBPETokenizer()
    texts = [*map(Counting().template, Style), "user assistant a b"]
    words.train_from_iterator(texts, config.vocab_size, min_frequency=1, show_progress=False)
    trained = json.loads(words.to_str())
    vocabulary = trained["model"]["vocab"]
    vocabulary |= {f"<{spare}>": spare for spare in range(len(vocabulary), config.vocab_size)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(trained)), chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    yield
