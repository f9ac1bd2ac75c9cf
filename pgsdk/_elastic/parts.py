"""The objects of a sharded state, taken apart into units whose names no layout changes.

A unit is an entry of a module's state dict, an optimizer's state for one parameter, or the whole
state dict of anything else. So a worker finds the units of its own objects by name, whichever
workers had them before.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pgsdk._common.errors import MismatchError, UsageError
from pgsdk._native.objects import is_dtensor
from pgsdk._reshard.slices import TensorSlice, is_tensor_like, slices_of
from pgsdk._torch_compat.replicas import is_zero
from pgsdk._torch_compat.torch_private import training

Units = dict[str, Any]

# The entries of an optimizer's parameter group that are not settings.
_MEMBERS = ("params", "param_names")


class Saved(NamedTuple):
    """What is known of a saved tensor before its data arrives."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    is_sharded: bool


def is_sharded(tensor: object) -> bool:
    return is_dtensor(tensor) or not isinstance(tensor, Tensor)


class Part:
    """An object with `state_dict` and `load_state_dict`."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def save(self) -> Units:
        return {self.name: self.value.state_dict()}

    def load(self, units: Units) -> None:
        self.value.load_state_dict(units[self.name])

    def optional_units(self) -> Iterable[str]:
        """Those that `save` gives only once they exist."""
        return ()

    def has_alone(self, unit: str) -> bool:
        """Whether other workers lack that unit, although its tensors are plain."""
        return False

    def room_for(self, unit: str, name: str, saved: Saved, own: Any) -> Any:
        """Where the tensor `name` arrives. `own` is what this object has by that name, if any."""
        if isinstance(own, TensorSlice | set | frozenset):
            return _fitting(name, saved, own)
        if is_dtensor(own):
            return torch.empty_like(_fitting(name, saved, own))
        if saved.is_sharded and own is None:
            raise UsageError(
                f"{name!r} is sharded, but a state that has just been built has no such tensor, so "
                "its new layout is unknown. Make it in build."
            )
        device = own.device if isinstance(own, Tensor) else "cpu"
        return torch.empty(saved.shape, dtype=saved.dtype, device=device)


class _TensorPart(Part):
    def save(self) -> Units:
        return {self.name: self.value}

    def load(self, units: Units) -> None:
        """It was filled in place."""

    def room_for(self, unit: str, name: str, saved: Saved, own: Any) -> Any:
        return _fitting(name, saved, own)


class _ModulePart(Part):
    def save(self) -> Units:
        return {f"{self.name}.{key}": value for key, value in self.value.state_dict().items()}

    def load(self, units: Units) -> None:
        state = self.value.state_dict()
        state.update({key: units[f"{self.name}.{key}"] for key in state})
        self.value.load_state_dict(state)

    def room_for(self, unit: str, name: str, saved: Saved, own: Any) -> Any:
        if name != unit:  # It is inside a module's extra state.
            return super().room_for(unit, name, saved, own)
        return _fitting(name, saved, own)


class _OptimizerPart(Part):
    def __init__(self, name: str, value: Any, parameter_names: Mapping[int, str]) -> None:
        super().__init__(name, value)
        if is_zero(value) and training.zero_overlaps_with_ddp(value):
            raise UsageError(f"state[{name!r}] has overlap_with_ddp, which Elastic cannot keep.")
        # Each ZeRO worker has an optimizer of its own, for some of the parameters.
        self._local = value.optim if is_zero(value) else value
        places = {id(each): str(place) for place, each in enumerate(_parameters(value))}
        self._parameters = {
            f"{name}.state.{parameter_names.get(id(each), places[id(each)])}": each
            for each in _parameters(self._local)
        }

    def save(self) -> Units:
        saved, units = self._local.state_dict(), list(self._parameters)
        settings = {key: value for key, value in saved.items() if key != "state"}
        settings["param_groups"] = [
            {key: value for key, value in group.items() if key not in _MEMBERS}
            for group in self.value.param_groups
        ]
        states = {units[place]: state for place, state in saved["state"].items()}
        return {self.name: settings, **states}

    def load(self, units: Units) -> None:
        settings, places = units[self.name], enumerate(self._parameters)
        states = {place: units[unit] for place, unit in places if unit in units}
        groups = self._local.state_dict()["param_groups"]
        self._local.load_state_dict({**settings, "state": states, "param_groups": groups})
        for group, values in zip(self.value.param_groups, settings["param_groups"], strict=True):
            group.update(values)

    def optional_units(self) -> Iterable[str]:
        return self._parameters

    def has_alone(self, unit: str) -> bool:
        return is_zero(self.value) and unit != self.name

    def room_for(self, unit: str, name: str, saved: Saved, own: Any) -> Any:
        """An optimizer makes its state in its first step, in the layout of each parameter."""
        parameter: Any = self._parameters.get(unit)
        if parameter is None:
            return super().room_for(unit, name, saved, own)
        if saved.shape == parameter.shape and (saved.shape or saved.is_sharded):
            return torch.empty_like(parameter.detach(), dtype=saved.dtype)
        device = "cpu" if saved.on_cpu else parameter.device
        whole = torch.empty(saved.shape, dtype=saved.dtype, device=device)
        if saved.is_sharded and is_dtensor(parameter):
            return type(parameter).from_local(whole, parameter.device_mesh)
        return whole


def parts_of(objects: Mapping[str, Any]) -> list[Part]:
    parameter_names = {
        id(parameter): f"{name}.{key}"
        for name, value in sorted(objects.items(), reverse=True)
        if isinstance(value, torch.nn.Module)
        for key, parameter in value.named_parameters()
    }

    def part(name: str, value: Any) -> Part:
        if isinstance(value, torch.optim.Optimizer):
            return _OptimizerPart(name, value, parameter_names)
        if isinstance(value, torch.nn.Module):
            return _ModulePart(name, value)
        return (_TensorPart if is_tensor_like(value) else Part)(name, value)

    return [part(name, value) for name, value in objects.items()]


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _fitting(name: str, saved: Saved, own: Any) -> Any:
    spec = slices_of(own).spec if is_tensor_like(own) else None
    if spec != (saved.shape, saved.dtype):
        raise MismatchError(
            f"the job's {name!r} is {saved.dtype}{list(saved.shape)}, but this worker's is "
            f"{spec or 'no tensor'}. Every worker must build the same state."
        )
    return own
