"""Run PyTorch's ops and small models on a device, and compare them with PyTorch's own results.

usage: python -m tools.torch_sweep [--export] [--fast-math] [NAME...]

They go through `torch.compile`, or with --export through torch-mlir's own export and `vkrun.loads`.
There, a wrong result is put down to torch-mlir if the reference, which runs the same linalg on the
CPU, is wrong too. The status is 1 if any other case fails.
"""

import argparse
import collections
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch_mlir import fx

import vkrun
from tools.torch_cases import CASES, Case

RIGHT, NOT_EXPORTED, MISEXPORTED = "right", "not exported", "exported wrongly"
EXPORT_SECONDS = 60


def case_named(name: str) -> Case:
    torch.manual_seed(0)
    return CASES[name]()


def difference(found: Any, expected: Any, tolerance: float) -> str:
    """Return how two results differ, or "" if they agree."""
    try:
        for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            allowed = tolerance if b.is_floating_point() or b.is_complex() else 0
            torch.testing.assert_close(a, b, rtol=allowed, atol=allowed, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


@torch.no_grad()
def compiled(case: Case, **options: Any) -> str:
    """Return "right", or how a case fails under `torch.compile`. No part may stay in PyTorch."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        function = torch.compile(case.function, backend="vkrun", fullgraph=True, options=options)
        found = function(*case.inputs)
    return difference(found, case.function(*case.inputs), case.tolerance) or RIGHT


@torch.no_grad()
def exported(case: Case, **options: Any) -> str:
    """Return "right", or how a case fails as a file that torch-mlir has exported."""
    expected = tree_leaves(case.function(*case.inputs))
    if (text := _export(case)) is None:
        return NOT_EXPORTED

    def results_of(function: Any) -> list[torch.Tensor] | None:
        try:
            found = tree_leaves(function(*(x.contiguous() for x in case.inputs)))
        except vkrun.UnsupportedError:
            raise
        except vkrun.Error:
            return None
        pairs = zip(found, expected, strict=True)  # torch-mlir drops the sign of uint8.
        return [torch.from_numpy(a.view("u1") if b.dtype == torch.uint8 else a) for a, b in pairs]

    found = results_of(vkrun.loads(text, **options))
    if not (fault := difference(found, expected, case.tolerance) if found else "it has failed"):
        return RIGHT
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "case.mlir")).write_text(text)
        on_cpu = results_of(vkrun.reference(path))
    return fault if on_cpu and not difference(on_cpu, expected, case.tolerance) else MISEXPORTED


def _export(case: Case) -> str | None:
    """Return torch-mlir's linalg for a case, or None. It may crash or hang, so a child runs it."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def work() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        torch.set_num_threads(1)
        module = case.function
        if not isinstance(module, torch.nn.Module):
            module = _Call(make_fx(module)(*case.inputs) if case.has_gradients else module)
        writer.send(
            str(fx.export_and_import(module, *case.inputs, output_type="linalg-on-tensors"))
        )

    (child := context.Process(target=work)).start()
    writer.close()
    try:
        return reader.recv() if reader.poll(EXPORT_SECONDS) else None
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()


class _Call(torch.nn.Module):
    """Any callable as a module, which is what the exporter takes."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=CASES, help="by default, all")
    parser.add_argument("--export", action="store_true")
    parser.add_argument("--fast-math", action="store_true")
    options, counts = parser.parse_args(), collections.Counter[str]()
    warnings.simplefilter("ignore")
    fx.export_and_import(_Call(torch.neg), torch.ones(1))  # Each child would import as much again.
    for name in options.names:
        try:
            outcome = (exported if options.export else compiled)(
                case_named(name), fast_math=options.fast_math
            )
        except (vkrun.Error, RuntimeError) as error:
            outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            outcome = NOT_EXPORTED if "torch-mlir cannot" in outcome else outcome
        counts[outcome if outcome in (RIGHT, NOT_EXPORTED, MISEXPORTED) else "failed"] += 1
        if outcome != RIGHT:
            print(f"{name}: {outcome}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
