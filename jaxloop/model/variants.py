"""The settings of models whose layers or loop are unlike Llama's. Plain Python.

`Config.variant` holds one of these, and `kinds` has the modules that it stands for.
"""

from dataclasses import dataclass

from jaxloop.errors import InputError, require_fields


@dataclass(frozen=True)
class VariantConfig:
    """The fields are checked by their types, and an `int` or a `float` must be positive."""

    def __post_init__(self) -> None:
        require_fields(self)


@dataclass(frozen=True)
class OuroConfig(VariantConfig):
    """Ordinary layers, which all loop, with the final norm after every pass."""


@dataclass(frozen=True)
class NanbeigeConfig(VariantConfig):
    """Llama's layers, which all loop, with the final norm after every pass unless it is skipped."""

    skips_norm: bool


@dataclass(frozen=True)
class HuginnConfig(VariantConfig):
    """A core that loops from a random state, and takes the prelude's output at every pass."""

    qk_bias: bool


@dataclass(frozen=True)
class HrmConfig(VariantConfig):
    """A low stack that runs several times for each run of a high one."""

    low_cycles: int
    is_prefix_lm: bool  # whether a prompt's tokens attend both ways


@dataclass(frozen=True)
class DoryConfig(VariantConfig):
    """Layers that keep the hidden state on the unit sphere, as in nGPT."""

    initializer_range: float  # the learned scales are stored as multiples of this
    initial_rate: float  # a branch's interpolation rate when its scale is `initializer_range`


@dataclass(frozen=True)
class Hybrid(VariantConfig):
    """Linear attention by the gated delta rule in some layers, and gated attention in the rest."""

    linear_layers: tuple[int, ...]
    key_heads: int
    value_heads: int  # groups of them share a key head's queries and keys
    key_dim: int  # the width of a key head
    value_dim: int
    conv_size: int  # the tokens that the short convolution sees

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_heads % self.key_heads:
            raise InputError(
                f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly."
            )

    @property
    def group(self) -> int:
        """The value heads of one key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The convolution's channels for one key head: its query, its key and its values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def state_size(self) -> int:
        """The numbers that one step of linear attention keeps for a sequence."""
        matrices = self.value_heads * self.key_dim * self.value_dim
        return matrices + self.key_heads * (self.conv_size - 1) * self.channels
