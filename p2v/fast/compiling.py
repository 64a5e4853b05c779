"""Compiled blocks and tokenizer. They are checked at start-up, and step aside with a notice."""

import importlib
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from p2v import distributed
from p2v.cards import triton_remedy
from p2v.errors import first_line
from p2v.fast import fused
from p2v.fast.agreement import Groups, require_agreement
from p2v.fast.tokenizer import FastTokenizer
from p2v.fast.transformer import FastBlock
from p2v.progress import notice


def compile_checked(network: nn.Module, trial: Callable[[], Groups]) -> bool:
    """Compile the rewritten parts of `network`, and keep that if `trial` gives the same as without."""
    kinds = (FastBlock,) if distributed.size() > 1 else (FastBlock, FastTokenizer)  # which would need collectives
    parts: list[Any] = [module for module in network.modules() if isinstance(module, kinds)]
    notice("Compiling. This takes a minute or two the first time.")
    _uncompile(parts)
    plain, reason = trial(), ""
    try:
        _configure()
        for part in parts:
            # With PyTorch's own random draws, so that both trials drop the same.
            part.compute = torch.compile(part.compute, dynamic=False, options={"fallback_random": True})
        require_agreement(trial(), plain)
    except torch.OutOfMemoryError:
        raise  # smaller passes are the remedy
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # the compiler's own first line names only itself
        reason = f"{first_line(cause)}.{triton_remedy()}"
    if not distributed.anyone(bool(reason)):
        return True
    _uncompile(parts)
    notice(f"Compilation is off, so this is slower: {reason or 'it failed in another process.'}")
    return False


def uncompiled(needed: bool) -> AbstractContextManager[Any]:
    """Run compiled modules as written: evaluation has too many shapes to be worth compiling."""
    return torch.compiler.set_stance("force_eager") if needed else nullcontext()


def _uncompile(parts: list[nn.Module]) -> None:
    for part in parts:
        vars(part).pop("compute", None)


def _configure() -> None:
    torch.compiler.assume_constant_result(fused.works)  # as a decorator, it would load the compiler for everyone
    # The fp32 products are BatchNorm's statistics, which need all their digits.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    # Blocks serve in several roles, and in many runs of a study.
    importlib.import_module("torch._dynamo.config").recompile_limit = 256  # type: ignore[attr-defined]
    # Otherwise the backward pass of fp32 statistics is traced in half precision.
    importlib.import_module("torch._functorch.config").backward_pass_autocast = "off"  # type: ignore[attr-defined]
