"""`make gpu-check`: the CUDA tests and the side-by-side benchmark, in one report, within ten minutes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from p2v.cards import cuda_problem

BUDGET_SECONDS = 570
BENCH = [str(Path(__file__).with_name("compare.py"))]
JOBS = ("pretrain", "fps", "predict", "modelnet40", "shapenetpart", "scanobjectnn")


def _start(words: list[str]) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def main(report: Path) -> int:
    if (problem := cuda_problem(0)) is not None:
        sys.exit(problem or f"torch {torch.__version__} sees no CUDA card here, so there is nothing to check.")
    deadline, failed = time.monotonic() + BUDGET_SECONDS, False
    report.write_text(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    # Compiling dominates, and needs cores and not the card. One step of every job, all at once,
    # fills the compiler's cache for the timed runs, which then have the card to themselves.
    checks = {"CUDA tests": ["-m", "pytest", "-q", "--cuda", "tests/test_on_cuda.py"]}
    warm_ups = {f"warm-up {job}": ["-m", "p2v", "bench", job, "--steps", "1"] for job in JOBS}
    roomy = torch.cuda.mem_get_info()[0] > 30e9 and (os.cpu_count() or 1) >= 8
    for group in [checks | warm_ups if roomy else checks, *({job: [*BENCH, job]} for job in JOBS)]:
        started = {title: _start(words) for title, words in group.items()}
        for title, process in started.items():
            try:
                output = process.communicate(timeout=max(deadline - time.monotonic(), 0.1))[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers, which hold the card's memory
                output = process.communicate()[0] + "Out of time. Run this again: compiled kernels are cached.\n"
            if title not in warm_ups:
                failed |= process.returncode != 0 or "slower" in output
                with report.open("a") as file:
                    file.write(f"\n## {title}\n\n```\n{output}```\n")
    sys.stdout.write(report.read_text())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
