"""The CUDA path, as far as a CPU can check it. test_on_cuda.py does the rest on a card."""

import contextlib
import logging
import os
import re
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from helpers import EVERY_TASK, ROOT, TOY_SCHEMA, cloud, toy_batch, toy_settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import p2v as library
from p2v import P2VError, cards, fast, hardware, tasks
from p2v.fast import capture
from p2v.geometry import dispatch, sampling
from p2v.hardware import Hardware
from p2v.inference.model import Model
from p2v.training.checkpoint import Checkpoint
from p2v.training.step import Step

CPU = Hardware(torch.device("cpu"), "fp32")


@pytest.fixture
def no_host_shortcuts(monkeypatch, caplog):
    monkeypatch.setattr(hardware, "CPU_DEVICES", ())
    caplog.set_level(logging.INFO, "p2v")
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("name", EVERY_TASK)
def test_a_step_never_waits_for_the_host(name, monkeypatch):
    """On the meta device, reading a value, a data-dependent shape and a stray CPU tensor all fail."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    fused = torch._fused_adamw_  # its meta kernel lacks the overload for a learning rate in a tensor
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **options: fused(*args, **{**options, "lr": 1.0}))
    task = tasks.build(toy_settings(name, train__frozen_epochs=1, machine__micro_batch=4), TOY_SCHEMA)
    step = Step(task, Hardware(torch.device("meta"), "fp32"), 1)
    for number in range(2):
        step({key: tensor.to("meta") for key, tensor in toy_batch().items()}, number)
    assert step.optimizer.members[-1].state[task.backbone.encoder.blocks[0].norm1.weight]["exp_avg"].is_meta


@pytest.mark.parametrize("name", EVERY_TASK)
def test_the_loss_compiles_without_graph_breaks(name, no_host_shortcuts):
    task = fast.rewritten(tasks.build(toy_settings(name, data__points=10), TOY_SCHEMA))
    losses = []
    for function in (task, torch.compile(task, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        losses.append(function(toy_batch(points=12)))
        losses[-1].backward()
    torch.testing.assert_close(*losses)


class Tape(TorchDispatchMode):
    """A CUDA graph in miniature: operators are replayed on the same tensors, and no Python runs again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten":
            self.calls.append(
                (
                    operator,
                    *tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, (args, kwargs or {}, result)),
                )
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh)):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def taped(monkeypatch, no_host_shortcuts):
    """Tapes in place of CUDA graphs. `steps` are those that may be recorded, and `fault` spoils a tape."""
    studio = types.SimpleNamespace(tapes=[], steps=[], recorders=0, fault=lambda tape: None)

    class Recorder:
        on_own_stream = contextlib.nullcontext

        def __init__(self):
            studio.recorders += 1

        def record(self, function):
            restore = studio.steps[-1].snapshot() if studio.steps else lambda: None
            with Tape() as tape:
                output = function()
            restore()  # a real capture runs nothing
            studio.tapes.append(tape)
            studio.fault(tape)
            return tape.replay, output

    monkeypatch.setattr(capture, "Recorder", Recorder)
    return studio


def train(settings, steps, numbers, saved=None, precision="fp32", **switches):
    task = tasks.build(settings, TOY_SCHEMA)
    steps.append(Step(task, Hardware(CPU.device, precision), 1))
    vars(steps[-1]).update(switches)
    if saved:
        task.load_state_dict(saved.task.state_dict())
        steps[-1].load_state_dict(saved.state_dict())
    for number in numbers:
        steps[-1](toy_batch(seed=number), number)
    return steps[-1]


@pytest.mark.parametrize(("name", "precision"), [*((name, "fp32") for name in EVERY_TASK), ("modelnet40", "fp16")])
def test_replayed_steps_follow_schedules_masks_unfreezing_and_resuming(name, precision, taped, caplog):
    settings = toy_settings(name).resized(20).replace({"train.frozen_epochs": 6})
    plain = train(settings, [], range(18), precision=precision)
    begun = train(settings, taped.steps, range(12), precision=precision, capture=True)
    replayed = train(settings, taped.steps, range(12, 18), begun, precision, capture=True)
    assert len(taped.tapes) == taped.recorders == 3 and "not captured" not in caplog.text
    torch.testing.assert_close(replayed.task.state_dict(), plain.task.state_dict(), atol=1e-6, rtol=1e-5)
    assert replayed.optimizer.scaler.state_dict() == plain.optimizer.scaler.state_dict()


GRADIENT_FAULTS = {"missing": lambda g: 0 * g, "negated": lambda g: -g, "shuffled": lambda g: g.flip(0)}


@pytest.mark.parametrize("fault", [*GRADIENT_FAULTS, "no update", "raises"])
def test_a_wrong_capture_steps_aside_and_changes_nothing(fault, taped, caplog):
    def spoil(tape):
        if fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        (place,) = (number for number, call in enumerate(tape.calls) if "fused_adamw" in str(call[0]))
        if fault == "no update":
            del tape.calls[place]
            return
        tokenizer = {weight.data_ptr() for weight in taped.steps[-1].task.backbone.tokenizer.parameters()}
        for weight, gradient in zip(*tape.calls[place][1][:2]):
            if weight.data_ptr() in tokenizer:
                tape.calls.insert(place, (lambda g: g.copy_(GRADIENT_FAULTS[fault](g)), [gradient], {}, gradient))

    taped.fault, settings = spoil, toy_settings("point2vec")
    plain, fallen_back = (train(settings, taped.steps, range(6), capture=capture) for capture in (False, True))
    assert caplog.text.count("not captured") == 1
    assert ("not permitted" if fault == "raises" else "disagrees with the plain path at") in caplog.text
    torch.testing.assert_close(fallen_back.task.state_dict(), plain.task.state_dict(), atol=0, rtol=0)


def test_a_failed_capture_reports_its_cause_and_not_that_of_the_clean_up(monkeypatch):
    @contextlib.contextmanager
    def graph(_, pool, stream, **options):
        assert stream is recorder.stream
        try:
            yield
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    stand_ins = {"graph": graph, "Stream": lambda: CPU, "graph_pool_handle": tuple, "CUDAGraph": object}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    generator = types.SimpleNamespace(clone_state=tuple, graphsafe_set_state=tuple)
    monkeypatch.setattr(capture, "generator", lambda _: generator)
    recorder = capture.Recorder()
    with pytest.raises(ZeroDivisionError):
        recorder.record(lambda: 1 / 0)


def test_predictions_on_mixed_sizes_share_one_stream_and_few_graphs(trained, taped, monkeypatch):
    batches = [[cloud(number=n, points=70 + 13 * n + size) for n in range(5 + size % 4)] for size in range(8)]
    expected = [
        answer.probability for batch in batches for answer in library.load(trained / "classifier").predict(batch)
    ]
    monkeypatch.setattr(Hardware, "cuda", True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    model = Model(Checkpoint.read(trained / "classifier/checkpoint.pt"), CPU, "model")
    np.testing.assert_allclose([a.probability for batch in batches for a in model.predict(batch)], expected, atol=1e-6)
    assert len(taped.tapes) == taped.recorders == 1


@pytest.mark.parametrize("compiler", ["works", "absent", *GRADIENT_FAULTS])
def test_compiled_parts_are_checked_layer_by_layer(compiler, no_host_shortcuts, monkeypatch, caplog):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        if compiler == "absent":
            raise RuntimeError("Failed to find C compiler")
        graphs.append(graph)
        return graph

    def compile_with_fault(function, dynamic, options):
        compiled = real(function, backend=backend, fullgraph=True, dynamic=dynamic)

        def spoiled(*inputs):
            tokens = compiled(*inputs)
            tokens.register_hook(GRADIENT_FAULTS[compiler])
            return tokens

        return spoiled if compiler in GRADIENT_FAULTS and "Tokenizer" in function.__qualname__ else compiled

    monkeypatch.setattr(torch, "compile", compile_with_fault)
    settings = toy_settings("point2vec", model__depth=6)
    plain, compiled = (train(settings, [], range(3), compile=switch) for switch in (False, True))
    assert caplog.text.count("Compilation is off") == (compiler != "works")
    assert ("slower: Failed to find C compiler" in caplog.text) == (compiler == "absent")
    assert ("at backbone.tokenizer" in caplog.text) == (compiler in GRADIENT_FAULTS)
    assert len(graphs) <= 9  # by role, not by block
    torch.testing.assert_close(compiled.task.state_dict(), plain.task.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("cuda", "card", "remedy"),
    [
        ("13.0", "NVIDIA A100, 550.54.15, 8.0", "reinstall torch --index-url https://download.pytorch.org/whl/cu126"),
        ("13.0", "Tesla V100, 580.65.06, 7.0", "whl/cu126"),
        ("13.0", "NVIDIA RTX 5090, 570.86, 12.0", "Update the driver to 580"),
        ("13.0", "NVIDIA H100, 580.65.06, 9.0", "busy or faulty"),
        ("13.0", "Field compute_cap is not valid", "whl/cu126"),
        (None, "NVIDIA RTX 4060 Laptop GPU, 581.29, 8.9", "whl/cu130"),
    ],
)
def test_a_card_that_cannot_start_is_named_with_its_remedy(cuda, card, remedy, monkeypatch, caplog):
    """This build of PyTorch, or a hidden card, makes the first kernel fail."""
    caplog.set_level(logging.INFO, "p2v")
    torch.cuda.is_available()  # before the card is no longer hidden
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: bool(cuda))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(cuda)))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: types.SimpleNamespace(stdout=f"{card}\n"))
    assert Hardware.choose("cpu").device.type == "cpu" and not caplog.text
    assert Hardware.choose().device.type == "cpu" and remedy in caplog.text
    with pytest.raises(P2VError, match="cannot start" if cuda else "without CUDA"):
        Hardware.choose("cuda")


def test_what_triton_lacks_is_named(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sysconfig.get_path", lambda _: "nowhere")
    assert cards.triton_remedy().endswith("sudo apt install gcc python{}.{}-dev".format(*sys.version_info))
    monkeypatch.setitem(sys.modules, "triton", None)
    assert cards.triton_remedy().endswith("pip install triton")
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in cards.triton_remedy()


def test_a_kernel_that_cannot_run_steps_aside(no_host_shortcuts, monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(dispatch, "_failed", set())
    monkeypatch.setitem(sys.modules, "p2v.geometry.kernels", None)
    points, start = torch.randn(2, 50, 3), torch.tensor([0, 1])
    for count in (5, 6):
        expected = sampling.farthest_points_plain(points, count, start)
        assert torch.equal(sampling.farthest_points(points, count, start), expected)
    assert caplog.text.count("kernel is off") == 1


GEOMETRY = """
import torch, oracle
from p2v import hardware
from p2v.geometry import dispatch, grouping, sampling
hardware.CPU_DEVICES, dispatch.KERNEL_DEVICES = (), ("cpu",)
torch.manual_seed(0)
for size in (37, 64, 65):
    points, start = torch.randn(2, size, 3), torch.tensor([5, 0])
    points[1, 10:] = points[1, 3]
    assert sampling.farthest_points(points, 12, start).tolist() == [*map(oracle.farthest, points, (12, 12), start)]
    ours, plain = grouping.patches_around(points[:, :4], points, 5), oracle.patches(points, points[:, :4], 5)
    torch.testing.assert_close(ours.norm(dim=3).sort().values, plain.norm(dim=3).sort().values)
    assert sampling.farthest_points(points * torch.nan, 12, start).max() < size
assert not dispatch._failed and dispatch._verified.cache_info().currsize == 4
"""
FUSED = """
import torch, kernel_cases
from p2v.fast import fused
from p2v.geometry import dispatch
dispatch.KERNEL_DEVICES, fused.DTYPE = ("cpu",), torch.float16  # the interpreter's NumPy has no bf16
torch.manual_seed(0)
for sizes in kernel_cases.ATTENTION:
    kernel_cases.check_attention("cpu", *sizes)
for sizes in kernel_cases.PATCHES:
    kernel_cases.check_patches("cpu", *sizes)
"""


@pytest.mark.parametrize("script", [GEOMETRY, FUSED], ids=["geometry", "fused"])
def test_kernels_match_the_oracle_when_interpreted(script):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT / "tests")}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize(
    ("name", "size", "count"), [("farthest", 8192, 1024), ("nearest", 2048, 32), ("nearest", 128, 3)]
)
def test_kernels_build_for_real_cards(name, size, count, capability):
    pytest.importorskip("triton")
    from p2v.geometry import kernels

    types = {"points": "*fp32", "queries": "*fp32", "starts": "*i64", "picks": "*i64"}
    kernel = getattr(kernels, f"{name}_kernel")
    assert built(kernel, kernels.launch_options(size, count), types, "i32", capability)["cubin"]


@pytest.mark.parametrize("capability", [80, 90])
def test_fused_kernels_build_for_cards_with_bf16(capability):
    pytest.importorskip("triton")
    from p2v.fast import attention_kernels as attention
    from p2v.fast import patch_kernels as patches

    types = {"kept": "*i1", "winners": "*u8", "terms": "*fp32", "rows": "i32"}
    for kernel in (attention.forward_kernel, attention.backward_kernel):
        assert built(kernel, attention.launch_options((1, 64, 1152), 6, 0.05), types, "*bf16", capability)["cubin"]
    for kernel in (patches.pooled_kernel, patches.rectified_kernel):
        code = built(kernel, {"POINTS": 32, "INPUTS": 512, "OUTPUTS": 384}, types, "*bf16", capability)["sass"]
        assert re.search(r"MMA\S*BF16", code), "the assembler dropped the product"


def built(kernel, constants, types, usual_type, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    options = {"num_warps": constants.pop("num_warps", 4)}
    signature = {key: "constexpr" if key in constants else types.get(key, usual_type) for key in kernel.arg_names}
    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature.values()) if "*" in kind}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options).asm
