"""Which weights a checkpoint holds, so that no run mixes the results of two."""

import hashlib
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxloop.checkpoint import fused, manifest
from jaxloop.checkpoint.adapter import Adapter
from jaxloop.checkpoint.file_hashes import digest_of
from jaxloop.checkpoint.hf_config import family_of, read_config
from jaxloop.checkpoint.safetensors_store import SafetensorsStore, shard_paths
from jaxloop.checkpoint.source import Source, replicated_layers
from jaxloop.checkpoint.store import Contents, with_replicated_layers
from jaxloop.devices import hosts
from jaxloop.devices.sharding import mesh_text
from jaxloop.placement import Placement

WEIGHTS = "weights"


def weight_digests(source: Source) -> dict[str, str]:
    """A hash of every byte of the weights, under a name that says which hashes compare with it."""
    if not manifest.is_converted(source.folder):
        return {WEIGHTS: digest_of(shard_paths(source))}
    stored = manifest.read(source.folder)
    if stored.digest is not None:
        return {WEIGHTS: stored.digest}
    return {"converted weights": digest_of([source.folder / name for name in stored.sizes])}


def agree_on_model(source: Source, placement: Placement) -> manifest.Identity:
    """The checkpoint's identity. Refused unless every process has it, and places it alike."""
    identity = identify(source)
    chosen = {"dtype": placement.dtype.name, "quantize": placement.quantize}
    chosen |= {"mesh": mesh_text(placement.mesh), "layout": placement.layout}
    hosts.require_same(
        {"a checkpoint of fingerprint": identity.fingerprint} | placement.config.as_json() | chosen
    )
    if jax.process_count() > 1:
        digests = weight_digests(source)
        common = set.intersection(*map(set, hosts.gather(digests)))
        hosts.require_same({f"{name} of digest": digests[name] for name in common})
    return identity


def fingerprints(source: Source) -> frozenset[str]:
    """The checkpoint's fingerprint, and the one that it would have if converted to bfloat16."""
    return frozenset(identify(source, dtype).fingerprint for dtype in (None, jnp.bfloat16))


def identify(source: Source, dtype: DTypeLike | None = None) -> manifest.Identity:
    """The identity that follows from a sample of the weights in `dtype`, and all of any adapter."""
    if manifest.is_converted(source.folder):
        base = manifest.read(source.folder).source
    else:
        store = SafetensorsStore(source)
        config = read_config(source)
        replicated = with_replicated_layers(store, replicated_layers(source))
        # Only a whole model has an identity, and `Contents` refuses any other.
        Contents(fused.split(replicated, family_of(source), config), config, source.name)
        base = store.identity(dtype)
    if source.adapter is None:
        return base
    adapter = Adapter(source.adapter, family_of(source))
    both = f"{base.fingerprint}{adapter.digest}{dtype == jnp.bfloat16}"
    digest = hashlib.sha256(both.encode()).hexdigest()[:16]
    return replace(base, name=source.with_adapters_name(base.name), fingerprint=digest)
