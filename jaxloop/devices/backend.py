"""The attached hardware, and the dtypes, the layout and the kernels that a model has there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxloop.devices.hardware import Hardware, hardware_of
from jaxloop.kernels import cpu
from jaxloop.utils.options import DTYPES, LAYOUTS, require_choice

_assumed: ContextVar[str | None] = ContextVar("platform", default=None)
_HOPPER = 9  # the compute capability of a GPU that is not attached
_C_DTYPES = "float32", "bfloat16", "int8", "float8_e4m3fn", "int4"
# Within `with c_matmul(True)`, a program may use the C matmul, which has no gradient or shards.
c_matmul = jax.make_user_context(False)


def hardware() -> Hardware:
    if platform := _assumed.get():
        return hardware_of(platform, _HOPPER if platform == "gpu" else 0)
    device = jax.local_devices()[0]
    is_cuda = "cuda" in device.client.platform_version.lower()
    return hardware_of(jax.default_backend(), float(device.compute_capability) if is_cuda else 0)


@contextmanager
def assuming(platform: str | None) -> Iterator[None]:
    """Make all choices as on another platform. JAX's cached traces are not redone."""
    token = _assumed.set(platform)
    try:
        yield
    finally:
        _assumed.reset(token)


def compute_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype that a model runs in: by default float32 on a CPU, and bfloat16 elsewhere."""
    if dtype is None:
        dtype = hardware().default_dtype
    with suppress(TypeError, ValueError, SyntaxError):  # what NumPy makes of an unknown name
        if np.dtype(dtype).name in DTYPES:
            dtype = np.dtype(dtype).name
    return np.dtype(require_choice("dtype", dtype, DTYPES))


def cache_dtype(dtype: DTypeLike, *, differentiable: bool = False) -> DTypeLike:
    """How the KV cache of a model in `dtype` is stored.

    Where XLA widens bfloat16, it would convert a whole cache at each update. So there the cache
    holds the raw bits or, where a gradient may pass through it, float32.
    """
    if dtype == jnp.bfloat16 and hardware().widens_bfloat16:
        return np.float32 if differentiable else np.uint16
    return dtype


def widens_weights(dtype: DTypeLike) -> bool:
    """Whether XLA widens weights of this dtype in order to use them."""
    return np.dtype(dtype).itemsize == 1 or bool(
        dtype == jnp.bfloat16 and hardware().widens_bfloat16
    )


def working_bytes(dtype: np.dtype) -> int:
    """The bytes of a temporary number. Before JAX 0.11, a CPU widens bfloat16 to float32."""
    is_native = hardware().platform == "cpu" and jax.__version_info__ >= (0, 11)
    return 4 if hardware().widens_bfloat16 and not is_native else dtype.itemsize


def choose_layout(layout: str | None, *, has_experts: bool, quantize: str | None) -> str:
    """The user's layout, or by default `stacked`, unless its slices would be slow.

    XLA copies a slice of stacked weights before it multiplies by it, which starves a GPU. In a
    call of the model or a gradient, a CPU loses less by that than it would in compiling code for
    each separate layer, unless the slice holds experts, most of which are not used. A CPU also has
    to unpack a slice of 4-bit weights.
    """
    if layout is None:
        unpacks = quantize == "int4" and hardware().widens_quantized
        return "separate" if hardware().copies_slices or has_experts or unpacks else "stacked"
    return require_choice("layout", layout, LAYOUTS)


def compiler_options(quantize: str | None) -> tuple[tuple[str, Any], ...]:
    """XLA's options for a model that is quantised in this way.

    A GPU applies a group's scale inside a matmul only on request, and if the matmul is not split.
    """
    if hardware().platform == "gpu" and quantize in ("int4", "fp8"):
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
    return hardware().has_pallas and bool(dtype == jnp.bfloat16) and kernels_allowed()


def has_c_kernels() -> bool:
    """Hosts could differ in whether they have a C compiler, so a job on several never uses them."""
    is_local_cpu = (
        hardware().platform == jax.default_backend() == "cpu" and jax.process_count() == 1
    )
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
    capability = hardware().cuda_capability
    takes_wide_heads = int(capability) == _HOPPER if differentiable else capability >= _HOPPER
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
