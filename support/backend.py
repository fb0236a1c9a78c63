"""A *back end* decides which code runs a model. This one is plain torch; a CPU has a faster one.

A back end may work on copies of its own. It never changes a module that a user can reach, so
`Networks` asks it again whenever the user has changed one.
"""

from typing import Any

from torch import nn

from model import Target
from sampler import Sampler
from speculative import BaseProposer, Decoder
from support.changes import DECODING, hooked, look, patches


class Backend:
    def pack(self, layer: nn.Module) -> nn.Module:
        """What is kept of a layer that has just been loaded."""
        return layer

    def network(self, module: Any, rounded: bool = False) -> Any:
        """A target, a drafter or a part of one, only to be called. If it only drafts, its weights
        may be `rounded`."""
        return module

    def unpack(self, network: Any) -> Any:
        """The ordinary torch module that a network stands for."""
        return network

    def tune(self, target: Any, runtime: Any, again: bool) -> None:
        """Times its own ways of running this network: once, unless it is told to `again`."""

    def search(self, proposer: Any, sampler: Sampler) -> Any:
        return proposer

    def decoder(
        self, target: Target, proposer: BaseProposer | None, sampler: Sampler, capacity: int
    ) -> Decoder:
        return Decoder(target, proposer, sampler, capacity)


class Networks:
    """A loaded target and its drafter. Until one is lent out, nobody can have changed its weights,
    so they are neither unpacked nor checked."""

    def __init__(self, backend: Backend, target: Target, drafter: Any, extras: Any) -> None:
        self.backend, self.target, self.drafter, self.extras = backend, target, drafter, extras
        self.lent: dict[str, nn.Module] = {}
        self.looks = self.look()
        self.version = 0  # counts the changes, each of which outdates decoders and their caches

    def lend(self, name: str) -> Any:
        """The "target" or the "drafter" as an ordinary module, which from now on is what runs."""
        if name not in self.lent and (network := getattr(self, name)):
            self.lent[name] = module = self.backend.unpack(network)
            self.looks[name] = *self.looks[name][:2], look(module)
        return self.lent.get(name)

    def look(self) -> dict[str, Any]:
        code, looks = [*filter(None, map(patches, DECODING))], {}
        for name in ("target", "drafter"):
            network, lent = self.lent.get(name, getattr(self, name)), name in self.lent
            looks[name] = code, bool(network) and hooked(network), lent and look(network)
        return looks

    def refresh(self) -> None:
        """Once a text: follows whatever the user has done since the last."""
        if (looks := self.look()) != self.looks:
            if looks["target"] != self.looks["target"]:
                self.target = self.backend.network(self.lent.get("target", self.target))
            self.drafter = self.lent.get("drafter", self.drafter)
            self.looks, self.version = looks, self.version + 1

    def predictable(self) -> bool:
        """Whether a text would fill the caches as the last one did. A hook may do anything,
        and on a GPU the weights are not read."""
        unread = self.lent and not self.target.norm.weight.is_cpu
        return not (unread or any(hooks for _, hooks, _ in self.looks.values()))
