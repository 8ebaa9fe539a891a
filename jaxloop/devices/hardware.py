"""Every choice that depends on the hardware, except the mesh. None changes a float32 token.

It has no JAX in it. `backend.hardware` gives the description of the attached device.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of device. The defaults are those that all accelerators share."""

    platform: str
    default_dtype: str = "bfloat16"
    cuda_capability: float = 0

    # How the device and XLA's compiler behave there.
    shares_host_memory: bool = False
    compiles_quickly: bool = False  # so that even a short job can repay a program that suits it
    # Whether a traced branch, or a loop of traced length, runs without a wait for the host.
    has_free_branches: bool = False
    skips_padding: bool = False  # whether attention leaves out masked keys and unused pages
    widens_bfloat16: bool = False  # to float32, in order to compute with it
    widens_quantized: bool = False  # into memory, and not within a matmul
    copies_slices: bool = False  # of stacked weights, before the engine multiplies by one
    repacks_matmul: bool = False  # its right operand, and is fastest with a float32 result
    batches_experts: bool = True  # whether one matmul for many experts beats one for each
    has_pallas: bool = False
    writes_whole_pages: bool = False  # faster than it writes one token of a page
    head_dim_multiple: int = 1  # to which the KV cache pads a head

    # Sizes, for one device. Larger ones would gain little speed.
    most_rows: int = 256  # of a default batch
    chunk_sizes: tuple[int, ...] = (128, 512, 2048)  # the tokens that a prefill may read at once
    page_size: int = 64  # tokens. Small pages share more, and large ones suit an accelerator
    scored_positions: int = 256  # that the head reads at once
    query_block: int | None = None  # the queries that attention takes at once, if not all
    key_block: int = 256
    expert_tile: int = 256  # the most tokens in one matmul of one expert
    decoding_steps: int = 32  # the most between two visits to the host
    stage_size: int = 4  # the steps in a decoding program. The host must call faster than they run
    # The tokens that the host dispatches before it has seen whether the one before was the last.
    tokens_ahead: int = 1
    most_drafted: int = 7  # the default limit on a step's guesses for one reply
    # About the rows that a matmul computes while it reads its weights, by the bytes of a weight.
    # An H100 does 295 FLOPs for each byte that it reads, and other accelerators are near that.
    free_rows: tuple[tuple[float, int], ...] = ((1.5, 256), (0.8, 128), (0, 96))

    # About the work that the device does in the time that a program takes to compile.
    rows_to_compile: int = 12_000  # rows times steps of decoding
    flops_to_compile: float = 1e16  # of a gradient

    @property
    def is_before_ampere(self) -> bool:
        return 0 < self.cuda_capability < 8

    def free_rows_for(self, weight_bytes: float) -> int:
        return next(rows for narrower, rows in self.free_rows if weight_bytes > narrower)

    def attention_blocks(self, time: int, width: int) -> tuple[int, int]:
        """How many of `time` queries, and how many of `width` keys, attention takes at once."""
        return min(time, self.query_block or time), min(width, self.key_block)


CPU = Hardware(
    platform="cpu",
    default_dtype="float32",
    shares_host_memory=True,
    compiles_quickly=True,
    has_free_branches=True,
    skips_padding=True,
    widens_bfloat16=True,
    widens_quantized=True,
    repacks_matmul=True,
    batches_experts=False,
    most_rows=64,
    chunk_sizes=(32, 128, 512),
    page_size=16,
    scored_positions=64,
    query_block=64,
    key_block=64,
    expert_tile=128,
    decoding_steps=4,
    stage_size=1,
    tokens_ahead=0,
    free_rows=((2, 8), (0, 4)),
    rows_to_compile=1500,
    flops_to_compile=2e12,
)
GPU = Hardware(platform="gpu", copies_slices=True, most_drafted=3)  # a guess widens its attention
TPU = Hardware(platform="tpu", has_pallas=True, writes_whole_pages=True, head_dim_multiple=128)
PLATFORMS = {hardware.platform: hardware for hardware in (CPU, GPU, TPU)}


def hardware_of(platform: str, cuda_capability: float = 0) -> Hardware:
    usual = PLATFORMS.get(platform) or Hardware(platform=platform)
    if not cuda_capability:
        return usual
    return replace(usual, cuda_capability=cuda_capability, widens_bfloat16=cuda_capability < 8)
