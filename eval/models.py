"""The model of an experiment: a checkpoint that is loaded when first needed, or one in memory."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Union

import jaxloop
from jaxloop.checkpoint.hf_config import family_of, read_config
from jaxloop.checkpoint.manifest import Identity
from jaxloop.checkpoint.origin import (
    as_trained_on,
    checked_tokenizer,
    fingerprints_of,
    possible_fingerprints,
    possible_sources,
    source_of,
    tokenizer_of,
)
from jaxloop.checkpoint.source import Source
from jaxloop.errors import InputError
from jaxloop.schedule.learned import TrainedOn

if TYPE_CHECKING:  # JAX is imported late, so that a bad flag is refused at once
    from jaxloop.placement import Placement

Placing = dict[str, Any]  # `dtype`, `mesh`, `quantize` and `layout`, as in `jaxloop.load`
AnyModel = Union[str, os.PathLike[str], Source, "jaxloop.Model", "ModelSource"]


class ModelSource(ABC):
    @staticmethod
    def of(model: AnyModel, revision: str | None = None, tokenizer: Any = None) -> ModelSource:
        if isinstance(model, ModelSource):
            return model
        if isinstance(model, str | os.PathLike | Source):
            return OnDisk(Source.find(model, revision), tokenizer)
        if not isinstance(model, jaxloop.Model):
            raise InputError(
                f"Give a hub id, a folder or a jaxloop.Model, not a {type(model).__name__}."
            )
        if revision is not None:
            raise InputError("A revision pins a hub id, and this model is already in memory.")
        return InMemory(model, tokenizer_of(model, tokenizer))

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def config(self) -> jaxloop.Config: ...

    @property
    @abstractmethod
    def tokenizer(self) -> Any: ...

    @abstractmethod
    def placement(self, placing: Placing, *, compact: bool = True) -> Placement: ...

    @abstractmethod
    def identity(self, placement: Placement) -> Identity:
        """Which weights these are. Refused unless every process has the same."""

    @abstractmethod
    def fingerprints(self) -> frozenset[str]:
        """Those by which learned weights know the model's checkpoint, in any dtype."""

    @abstractmethod
    def trained_on(self) -> TrainedOn | None:
        """What weights that are trained on this model record of it."""

    @property
    def fused(self) -> list[str]:
        """The projections that the model's family stores as parts of one matrix."""
        return []

    def digests(self) -> dict[str, str]:
        """Hashes of any bytes of the weights that `identity` leaves out."""
        return {}

    @abstractmethod
    def load(self, placing: Placing, *, compact: bool = True) -> jaxloop.Model: ...


@dataclass(frozen=True)
class OnDisk(ModelSource):
    source: Source
    given_tokenizer: Any = None

    @property
    def name(self) -> str:
        return self.source.full_name

    @cached_property
    def config(self) -> jaxloop.Config:
        return read_config(self.source)

    @cached_property
    def tokenizer(self) -> Any:
        if self.given_tokenizer is not None:
            return checked_tokenizer(self.given_tokenizer)
        return jaxloop.load_tokenizer(self.source)

    def placement(self, placing: Placing, *, compact: bool = True) -> Placement:
        from jaxloop.checkpoint.loading import compact_placement
        from jaxloop.placement import Placement

        if compact:
            return compact_placement(self.source, **placing)
        return Placement.attached(self.config, **placing)

    def identity(self, placement: Placement) -> Identity:
        from jaxloop.checkpoint.identity import agree_on_model

        return agree_on_model(self.source, placement)

    def fingerprints(self) -> frozenset[str]:
        return fingerprints_of(self.source)

    def trained_on(self) -> TrainedOn:
        return as_trained_on(self.source, self.fingerprints())

    @property
    def fused(self) -> list[str]:
        return family_of(self.source).fused_parts

    def digests(self) -> dict[str, str]:
        from jaxloop.checkpoint.identity import weight_digests

        return weight_digests(self.source)

    def load(self, placing: Placing, *, compact: bool = True) -> jaxloop.Model:
        from jaxloop.checkpoint.loading import load_compact

        return (load_compact if compact else jaxloop.load)(self.source, **placing)


@dataclass(frozen=True, eq=False)
class InMemory(ModelSource):
    model: jaxloop.Model
    given_tokenizer: Any

    @cached_property
    def name(self) -> str:
        source = source_of(self.model)
        return f"{source.full_name if source else 'a model'} in memory"

    @property
    def config(self) -> jaxloop.Config:
        return self.model.config

    @property
    def tokenizer(self) -> Any:
        return self.given_tokenizer

    def placement(self, placing: Placing, *, compact: bool = True) -> Placement:
        from jaxloop.placement import Placement

        for name, value in placing.items():
            if value is not None:
                raise InputError(f"This model is already in memory. Give {name}= to jaxloop.load.")
        return Placement.of(self.model)

    def identity(self, placement: Placement) -> Identity:
        from jaxloop.checkpoint.fingerprint import drop_stale_programs, fingerprint
        from jaxloop.devices.hosts import require_same

        drop_stale_programs(self.model)
        digest = fingerprint(self.model)
        require_same({"a model of fingerprint": digest})
        return Identity(self.name, None, digest)

    def fingerprints(self) -> frozenset[str]:
        return possible_fingerprints(self.model)

    def trained_on(self) -> TrainedOn | None:
        sources = possible_sources(self.model)
        return as_trained_on(sources[0], self.fingerprints()) if sources else None

    def load(self, placing: Placing, *, compact: bool = True) -> jaxloop.Model:
        return self.model
