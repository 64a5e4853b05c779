"""Why an NVIDIA card does not work, or works slowly, and the command that mends it."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path

import torch

from p2v.errors import first_line, pip_install

Card = tuple[str, int, float]  # name, driver and compute capability

WHEELS = "https://download.pytorch.org/whl"
# The least driver of CUDA 13 and of CUDA 12, and the compute capabilities that their wheels are built for.
DRIVER_13, DRIVER_12 = 580, 525
OLDEST_13, OLDEST_12, NEWEST_12 = 7.5, 5.0, 9.0


def cuda_problem(index: int) -> str | None:
    """None if the card runs a kernel, and empty if there is no card. PyTorch also counts those it cannot start."""
    if index >= torch.cuda.device_count():
        card = _described(index) if not torch.backends.cuda.is_built() else None
        return f"This is a build of PyTorch without CUDA. {_remedy(card)}" if card else ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they say the same at greater length
            torch.ones(1, device=f"cuda:{index}").add_(1).item()
    except Exception as error:
        cause = f"CUDA {torch.version.cuda} cannot start: {first_line(error)}."
        card = _described(index)
        newer_wheel = int((torch.version.cuda or "0").partition(".")[0]) >= 13
        if card and _fitting_wheel(card) == ("cu130" if newer_wheel else "cu126"):
            return f"{cause} This PyTorch fits the {card[0]}, so see whether nvidia-smi shows it busy or faulty."
        return f"{cause} {_remedy(card)}"
    return None


def _described(index: int) -> Card | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    query = ["nvidia-smi", f"--id={index}", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        name, driver, capability = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout.split(",")
        return name.strip(), int(driver.partition(".")[0]), float(capability)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def _fitting_wheel(card: Card) -> str | None:
    _, driver, capability = card
    if driver >= DRIVER_13 and capability >= OLDEST_13:
        return "cu130"
    return "cu126" if driver >= DRIVER_12 and OLDEST_12 <= capability <= NEWEST_12 else None


def _remedy(card: Card | None) -> str:
    def install(wheel: str) -> str:
        # No version, since not every release is built for every CUDA.
        return pip_install("--force-reinstall", "torch", "--index-url", f"{WHEELS}/{wheel}")

    if card is None:
        return f"With a driver before {DRIVER_13} or a card before Turing, install this build:\n  {install('cu126')}"
    name, driver, capability = card
    facts = f"The {name} has driver {driver} and compute capability {capability}"
    if wheel := _fitting_wheel(card):
        return f"{facts}. Install the build that fits:\n  {install(wheel)}"
    if capability < OLDEST_12:
        return f"{facts}, which PyTorch no longer supports."
    return f"{facts}. Update the driver to {DRIVER_13} or newer."


def triton_remedy() -> str:
    """A sentence on what Triton lacks here, if anything. Kernels and compilation both need it."""
    if sys.modules.get("triton", True) is None or importlib.util.find_spec("triton") is None:
        if sys.platform == "win32":
            return " Triton has no official wheel for Windows: run p2v under WSL 2 for full speed."
        return f" Install Triton with:\n  {pip_install('triton')}"
    lacking = []
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        lacking.append("gcc")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        lacking.append(f"python{sysconfig.get_python_version()}-dev")
    if not lacking:
        return ""
    return f" Triton needs a C compiler and Python.h. On Debian or Ubuntu:\n  sudo apt install {' '.join(lacking)}"
