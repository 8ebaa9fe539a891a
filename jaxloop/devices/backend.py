"""Every choice that depends on the hardware, except the mesh. None changes a float32 token."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxloop.kernels import cpu
from jaxloop.utils.options import DTYPES, LAYOUTS, require_choice
from jaxloop.utils.sizes import geometric, round_up

_assumed: ContextVar[str | None] = ContextVar("platform", default=None)
_C_DTYPES = "float32", "bfloat16", "int8", "float8_e4m3fn", "int4"
# Within `with c_matmul(True)`, a program may use the C matmul, which has no gradient or shards.
c_matmul = jax.make_user_context(False)


def platform() -> str:
    return _assumed.get() or jax.default_backend()


@contextmanager
def assuming(name: str | None) -> Iterator[None]:
    """Make this module's choices as on another platform. JAX's cached traces are not redone."""
    token = _assumed.set(name)
    try:
        yield
    finally:
        _assumed.reset(token)


def on_cpu() -> bool:
    return platform() == "cpu"


def is_before_ampere() -> bool:
    """Whether the attached device is a GPU older than Ampere. False under `assuming`."""
    if _assumed.get() is not None:
        return False
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) < 8


def _widens_bfloat16() -> bool:
    return on_cpu() or is_before_ampere()


def compute_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype that a model runs in: by default float32 on a CPU, and bfloat16 elsewhere."""
    if dtype is None:
        dtype = jnp.float32 if on_cpu() else jnp.bfloat16
    with suppress(TypeError, ValueError, SyntaxError):  # what NumPy makes of an unknown name
        if np.dtype(dtype).name in DTYPES:
            dtype = np.dtype(dtype).name
    return np.dtype(require_choice("dtype", dtype, DTYPES))


def cache_dtype(dtype: DTypeLike, *, differentiable: bool = False) -> DTypeLike:
    """How the KV cache of a model in `dtype` is stored.

    Where XLA widens bfloat16, it would convert a whole cache at each update. So there the cache
    holds the raw bits or, where a gradient may pass through it, float32.
    """
    if dtype == jnp.bfloat16 and _widens_bfloat16():
        return np.float32 if differentiable else np.uint16
    return dtype


def widens_weights(dtype: DTypeLike) -> bool:
    """Whether XLA widens weights of this dtype in order to use them."""
    return np.dtype(dtype).itemsize == 1 or bool(dtype == jnp.bfloat16 and _widens_bfloat16())


def working_bytes(dtype: np.dtype) -> int:
    """The bytes of a temporary number. Before JAX 0.11, a CPU widens bfloat16 to float32."""
    widens = jax.__version_info__ < (0, 11) if on_cpu() else is_before_ampere()
    return 4 if widens else dtype.itemsize


def choose_layout(layout: str | None, *, has_experts: bool, quantize: str | None) -> str:
    """The user's layout, or by default `stacked`, unless its slices would be slow.

    XLA copies a slice of stacked weights before it multiplies by it, which starves a GPU. In a
    call of the model or a gradient, a CPU loses less by that than it would in compiling code for
    each separate layer, unless the slice holds experts, most of which are not used. A CPU also has
    to unpack a slice of 4-bit weights.
    """
    if layout is None:
        is_slow_to_slice = platform() == "gpu" or has_experts or (on_cpu() and quantize == "int4")
        return "separate" if is_slow_to_slice else "stacked"
    return require_choice("layout", layout, LAYOUTS)


def most_rows() -> int:
    """The most rows of a default batch on one device. More would gain little speed."""
    return 64 if on_cpu() else 256


def chunk_sizes() -> tuple[int, ...]:
    """The tokens that one device may prefill at once. More would gain little speed."""
    return (32, 128, 512) if on_cpu() else (128, 512, 2048)


def page_size() -> int:
    """The tokens in a page. Small pages share more, and large ones suit an accelerator."""
    return 16 if on_cpu() else 64


def decoding_steps() -> int:
    """The most decoding steps between two visits to the host, which a CPU makes cheaply."""
    return 4 if on_cpu() else 32


def stage_size() -> int:
    """The steps in one decoding program. An accelerator runs one faster than a host can call it."""
    return 1 if on_cpu() else 4


def tokens_ahead() -> int:
    """The tokens that the host dispatches before it has seen whether the one before was the last.

    An accelerator then has work while the host looks, at the cost of a token after all rows stop.
    """
    return 0 if on_cpu() else 1


def free_rows(weight_bytes: float) -> int:
    """About how many rows a matmul computes in the time that it takes to read weights so wide.

    An H100 does 295 FLOPs for each byte that it reads, and other accelerators are near that.
    """
    if on_cpu():
        return 8 if weight_bytes > 2 else 4
    return 256 if weight_bytes > 1.5 else 128 if weight_bytes > 0.8 else 96


def most_drafted() -> int:
    """The default limit on a step's guesses for one reply. Each makes a GPU's attention wider."""
    return 3 if platform() == "gpu" else 7


def flops_to_compile() -> float:
    """About the FLOPs that a device does in the time that a gradient takes to compile."""
    return 2e12 if on_cpu() else 1e16


def can_skip_masked_blocks() -> bool:
    """Whether attention skips the keys that no query sees, by a branch or a loop of traced length.

    True on a CPU. On a GPU, such a branch or loop would make the device wait for the host.
    """
    return on_cpu()


def attention_blocks(time: int, width: int) -> tuple[int, int]:
    """How many of `time` queries, and how many of `width` keys, attention takes at once."""
    return (min(time, 64), min(width, 64)) if can_skip_masked_blocks() else (time, min(width, 256))


def pages_at_once(rows: int) -> int:
    """The pages in each block of a CPU's attention: few enough to stay in a core's cache."""
    return 32 if rows > 8 else 16


class Tiles(NamedTuple):
    """How a mixture of experts groups its tokens."""

    size: int  # the tokens in a tile
    number: int  # enough tiles for any routing
    at_once: int  # the tiles in one batched matmul, which copies their experts' weights

    @property
    def sizes(self) -> list[int]:
        """The numbers of rows that a tile may compute. It takes the least that holds its tokens."""
        parts = [size for size in (self.size // 4, self.size // 2) if size >= 32]
        return [0, *parts, self.size] if can_skip_masked_blocks() else [0, self.size]


def expert_tiles(tokens: int, per_token: int, experts: int, expert_bytes: int) -> Tiles:
    """Tiles that each hold about an expert's mean load. Larger ones would gain little speed."""
    chosen = tokens * per_token
    size = min(tokens, geometric(-(-chosen // experts), 16, 2), 128 if on_cpu() else 256)
    count = min(chosen, experts + max(0, chosen - experts) // size)
    calls = count if can_skip_masked_blocks() else -(-count // max(1, 2**28 // expert_bytes))
    return Tiles(size, round_up(count, calls), -(-count // calls))


def expert_capacity(tokens: int, mean_load: int) -> int:
    """The tokens that every expert takes at once. Up to 256 cost no more than reading it."""
    return min(tokens, round_up(max(1, mean_load), 256))


def stored_head_dim(head_dim: int) -> int:
    """The width of a head in the KV cache. A TPU pads it anyway, and its kernel needs that."""
    return round_up(head_dim, 128) if platform() == "tpu" else head_dim


def product_dtype(dtype: DTypeLike) -> DTypeLike:
    """The dtype for a product that may be rounded to `dtype`. A CPU is fastest with float32."""
    return jnp.float32 if on_cpu() else dtype


def compiler_options(quantize: str | None) -> tuple[tuple[str, Any], ...]:
    """XLA's options for a model that is quantised in this way.

    A GPU applies a group's scale inside a matmul only on request, and if the matmul is not split.
    """
    if platform() == "gpu" and quantize in ("int4", "fp8"):
        return (
            ("xla_gpu_experimental_enable_subchannel_dequantisation_fusion", True),
            ("xla_gpu_experimental_force_split_k", 1),
        )
    return ()


def kernels_allowed() -> bool:
    """False if the user has asked for only the code that XLA generates."""
    setting = os.environ.get("JAXLOOP_KERNELS") or "on"
    return require_choice("variable JAXLOOP_KERNELS", setting.lower(), ("on", "off")) == "on"


def uses_pallas(dtype: DTypeLike) -> bool:
    """Whether a TPU's Pallas kernels run. Not for float32, as they ask for no full precision."""
    return platform() == "tpu" and bool(dtype == jnp.bfloat16) and kernels_allowed()


def has_c_kernels() -> bool:
    """Hosts could differ in whether they have a C compiler, so a job on several never uses them."""
    is_local_cpu = on_cpu() and jax.default_backend() == "cpu" and jax.process_count() == 1
    return is_local_cpu and kernels_allowed() and cpu.is_available()


def multiplies_in_c(x: jax.Array, weight: jax.Array, group: int) -> bool:
    """Whether the C kernel takes this matmul, in which `group` inputs share a scale.

    XLA widens a narrow matrix into memory before it multiplies by it. It is as fast for a few rows
    of float32, and faster for many of bfloat16 on a processor with instructions for that.
    """
    if not c_matmul.value or weight.ndim != 2 or group % 16 or weight.dtype.name not in _C_DTYPES:
        return False
    has_few_rows = x.size <= 16 * x.shape[-1]
    if weight.dtype == jnp.float32:
        return not has_few_rows
    if x.dtype == weight.dtype == jnp.bfloat16:
        return has_few_rows or not cpu.has_bfloat16_instructions()
    return True


def decoding_kernel(
    dtype: DTypeLike, head_dim: int, *, is_plain: bool
) -> Literal["c", "pallas"] | None:
    """The kernel that reads a row's pages in place while decoding, or None for XLA's form.

    A TPU's kernel needs plain attention: no window or soft cap.
    """
    if uses_pallas(dtype):
        return "pallas" if is_plain else None
    return "c" if head_dim % 8 == 0 and has_c_kernels() else None


def attention_kernel(
    dtype: DTypeLike, head_dim: int, *, differentiable: bool = False
) -> Literal["cudnn", "splash"] | None:
    """The fused kernel for a prefill or, if `differentiable`, a pass with a gradient.

    cuDNN's needs Ampere or later, and Hopper or later for heads over 128. Its backward pass takes
    those on Hopper alone, which JAX does not check.
    """
    if uses_pallas(dtype):
        return "splash"
    device = jax.local_devices()[0]
    if "cuda" in device.client.platform_version.lower():
        capability = float(device.compute_capability)
    else:
        capability = 9 if _assumed.get() == "gpu" else 0
    takes_wide_heads = int(capability) == 9 if differentiable else capability >= 9
    widest = 256 if takes_wide_heads else 128
    suits = capability >= 8 and dtype == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= widest
    return "cudnn" if suits and kernels_allowed() else None


def kernels_in_use(head_dim: int) -> list[str]:
    """The names of the kernels that a bfloat16 model would use."""
    names = {
        "attention and matmuls in C": has_c_kernels(),
        "cuDNN's fused attention": attention_kernel(jnp.bfloat16, head_dim) == "cudnn",
        "Pallas paged attention, splash attention and grouped matmul": uses_pallas(jnp.bfloat16),
    }
    return [name for name, is_used in names.items() if is_used]
