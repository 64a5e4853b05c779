"""Exact rewrites of `models/`, and the one place that applies them.

`rewritten(network)` is a twin that shares the network's weights and computes the same, faster. A part that was
changed, by a hook, a swapped layer or an edit of its source, stays in its plain form.
"""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from p2v.fast.batchnorm import GlobalBatchNorm
from p2v.fast.heads import FastPartHead
from p2v.fast.linear import FastLinear
from p2v.fast.tokenizer import FastBackbone, FastTokenizer
from p2v.fast.transformer import FastBlock, FastTransformer
from p2v.files import digest
from p2v.models.backbone import Backbone
from p2v.models.heads import PartHead
from p2v.models.tokenizer import Tokenizer
from p2v.models.transformer import Block, Transformer
from p2v.progress import notice

# Each rewrite, and the `fingerprint` of the plain form that it equals. To make a change of yours fast, make it
# in the rewrite too and put the new fingerprint here: tests/test_fast.py prints it, and compares the two forms.
REWRITES: dict[type[nn.Module], tuple[type[nn.Module], str]] = {
    Tokenizer: (FastTokenizer, "12240437ea7f29f6"),
    Block: (FastBlock, "5ebb2199caac3e14"),
    Transformer: (FastTransformer, "88bc01bf54847448"),
    Backbone: (FastBackbone, "0f1dd88426c11e73"),
    PartHead: (FastPartHead, "8cde22d04ebfe523"),
}
_LAYERS: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: FastLinear, nn.BatchNorm1d: GlobalBatchNorm}
_CALLED_AS_THEY_ARE = ("position", "offsets", "category", "local", "output")  # so any change in these takes effect
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def rewritten[Network: nn.Module](network: Network) -> Network:
    """The fast twin of a network as it is now. One line says which parts stay plain, if any."""
    changed = changed_parts(network)
    if changed:
        more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
        names = ", ".join(name or type(network).__name__ for name in changed[:3])
        notice(f"Changed, so run in plain form, which is slower: {names}{more}.")
    return _twin(network, "", changed)


def changed_parts(network: nn.Module) -> list[str]:
    """The names of the innermost modules that no rewrite may stand in for."""
    changed = [name for name, module in network.named_modules() if _is_changed(module)]
    return [name for name in changed if not any(other != name and _holds(name, other) for other in changed)]


def configuration(network: nn.Module) -> list[Any]:
    """A quick look at all that a twin depends on. While this stays equal, the twin is current."""
    facts: list[Any] = [[*vars(kind).values()] for kind in REWRITES]
    for module in network.modules():
        options = [
            value for key, value in vars(module).items() if key != "training" and type(value) in (int, float, bool)
        ]
        tensors = (*module._parameters.values(), *module._buffers.values())
        facts += [module, _is_hooked(module), options, [tensor is not None and tensor.data_ptr() for tensor in tensors]]
    return facts


def fingerprint(module: nn.Module) -> str:
    """Of what a rewrite replaces: the module's methods, and the kinds of its layers. Sizes do not count."""
    methods = {name: _code(method) for name, method in vars(type(module)).items() if _is_method(name, method)}
    layers = {
        name: sorted({_kind(layer) for layer in (child if isinstance(child, nn.ModuleList) else [child])})
        for name, child in module.named_children()
        if name not in _CALLED_AS_THEY_ARE
    }
    return digest([methods, layers])


def _is_method(name: str, value: Any) -> bool:
    return callable(value) and not name.startswith("__")


@functools.cache
def _code(method: Callable[..., Any]) -> list[str]:
    """Its lines, without comments and docstring."""
    try:
        source = re.sub(r'(?s)""".*?"""|#[^\n]*', "", inspect.getsource(method.__code__))
    except (OSError, AttributeError):  # written at a prompt, or no function at all
        return []
    return [line.rstrip() for line in source.splitlines() if line.strip()]


def _kind(layer: nn.Module) -> str:
    tensors = [name for name, _ in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))]
    averages = getattr(layer, "momentum", 0) is None  # a BatchNorm without momentum
    return f"{type(layer).__module__.partition('.')[0]} {type(layer).__name__} {sorted(tensors)} {averages}"


def _is_hooked(module: nn.Module) -> bool:
    """PyTorch has no public way to ask."""
    own = any(getattr(module, hooks) for hooks in _HOOKS)
    everywhere = any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)
    patched = any(
        _is_method(name, vars(type(module))[name]) for name in vars(module).keys() & vars(type(module)).keys()
    )
    return own or everywhere or patched


def _is_changed(module: nn.Module) -> bool:
    rewrite = REWRITES.get(type(module))
    return _is_hooked(module) or (rewrite is not None and fingerprint(module) != rewrite[1])


def _holds(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _twin(module: Any, name: str, changed: list[str]) -> Any:
    kind = type(module)
    is_ours = not name or kind.__module__.startswith("p2v.") or kind in (nn.Sequential, nn.ModuleList, *_LAYERS)
    if not is_ours or _is_hooked(module):
        return module
    twin = copy.copy(module)  # with the very dictionaries that hold the parameters and buffers
    twin._modules = {
        key: child if child is None else _twin(child, f"{name}.{key}" if name else key, changed)
        for key, child in module._modules.items()
    }
    if kind in REWRITES and not any(_holds(name, part) for part in changed):
        twin.__class__ = REWRITES[kind][0]
    else:
        twin.__class__ = _LAYERS.get(kind, kind)
    return twin
