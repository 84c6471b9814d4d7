"""Check Tilax on this machine's NVIDIA GPU, within a deadline, and write one report.

    python tools/gpu_check.py --report gpu_report.md

It runs the value tests and random kernels on the card, a few under compute-sanitizer, and `tilax bench`. It needs
pytest, pytest-xdist and hypothesis, and no network. The report is rewritten as results come, so a run that is killed
keeps them. The exit status is 0 if every step passed, 1 if one failed, and 3 if some only timed out or could not run.
A benchmark passes if its results are right, whatever its speed.

On the tests' mock driver it is a rehearsal, at small sizes:

    PYTHONPATH=tests python -m rig tools/gpu_check.py --seconds 1200
"""

import argparse
import datetime
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from pytest_results import read_results
from timed_steps import Reading, Report, Status, Step, run_step

ROOT = Path(__file__).resolve().parents[1]
SPARE_SECONDS = 5  # To stop the last step and write the report.
PACKAGES = re.compile(r"jax|jaxlib|jax.cuda\d+.p.*|triton|numpy|nvidia.(cudnn|cublas|cuda.runtime).*")
NO_SANITIZER = "compute-sanitizer is not installed, so nothing was checked. `nvidia-cuda-sanitizer-api` on PyPI has it."
MOCK_NOTICE = (
    "**This is a rehearsal on a mock driver. No GPU took part, its sizes are small, and its times mean nothing.**"
)

# This process never imports JAX, so it holds nothing on the GPU, and no fault there can stop its report.
DESCRIBE_DEVICE = """
import jax, tilax
gpus = jax.devices("cuda")
assert jax.default_backend() == "gpu", "JAX does not use the GPU by default"
print("Tilax is in", tilax.__path__[0])
print(gpus[0].client.platform_version)
print(f"Device: {gpus[0].device_kind}, compute capability {gpus[0].compute_capability}, the first of {len(gpus)}.")
"""
# The benchmark finds a GPU's peaks on arrays that would take the emulator days, and for int8 XLA needs cuBLAS.
SMALL_BENCH = """
import sys
from tilax.tools import cli
from tilax.timing import peaks
peaks._GPU_MATRIX_SIDE, peaks._GPU_VECTOR_LENGTH = 32, 1024
del peaks._GPU_SUMS["int8"]
sys.exit(cli.main(["bench", "--size", "small", "--seconds", "0.01", *sys.argv[1:]]))
"""
RANDOM_KERNELS = "tests/fuzz/test_machine_code.py::test_a_gpu_agrees"
SUITE_TEST = "tests/tools/test_suite.py::test_agrees_in_bfloat16_at_another_scale"
SANITIZED = [f"{SUITE_TEST}[cuda-{name}]" for name in ("matmul-tpu", "attention-tpu", "paged-decode")]


def read_device(output: str) -> Reading:
    found = re.search(r"^Device: (.*)\n", output, re.MULTILINE)
    return Reading(found[1], output, is_complete=True) if found else Reading("JAX has shown no GPU.")


def read_sanitizer(output: str) -> Reading:
    """Tests that pass prove nothing unless the tool also says that it found nothing."""
    tests = read_results(output)
    findings = [line for line in output.splitlines() if line.startswith("=========")]
    totals = re.findall(r"(?:ERROR|RACECHECK) SUMMARY: ((\d+) .*)", "\n".join(findings))
    return Reading(
        f"{tests.summary} The sanitizer: {'; '.join(text for text, _ in totals) or 'no summary'}.",
        "\n".join([*findings[:200], tests.details]),
        is_complete=tests.is_complete and bool(totals),
        has_fault=tests.has_fault or any(int(count) for _, count in totals),
    )


def read_bench(output: str) -> Reading:
    checks = re.findall(r"  (ok|WRONG) \(error", output)
    mean = re.search(r"^Geometric mean: .*", output, re.MULTILINE)
    summary = f"{checks.count('ok')} kernels right, {checks.count('WRONG')} wrong." + (f" {mean[0]}." if mean else "")
    return Reading(summary, output, is_complete=bool(mean), has_fault="WRONG" in checks)


def find_sanitizer() -> str | None:
    """On PATH, in a CUDA toolkit, or in NVIDIA's wheels."""
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*")
    toolkits = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")), *wheels]
    folders = [*os.get_exec_path(), *(str(home / name) for home in toolkits for name in ("bin", "compute-sanitizer"))]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def pytest(*arguments: str, workers: int) -> list[str]:
    options = ["-p", "pytest_results", "-p", "no:cacheprovider", "-q", "--tb=short", "--ptx-share=0", "--no-shrink"]
    return [sys.executable, "-m", "pytest", *options, f"--numprocesses={workers}", "-m", "gpu", *arguments]


def plan(workers: int, *, is_rehearsal: bool) -> list[Step]:
    """The steps after the first. Their shares are about the seconds that each gets of eight minutes."""
    values, random, few = ["tests", "--ignore=tests/fuzz"], [RANDOM_KERNELS], [*SANITIZED, f"{RANDOM_KERNELS}[0]"]
    bench, others = [sys.executable, "-m", "tilax", "bench", "--size", "gpu"], []
    if is_rehearsal:
        values = ["tests/tracing/test_batching.py", "tests/backends/cuda/test_sums_of_products.py"]
        random = [f"{RANDOM_KERNELS}[0]", f"{RANDOM_KERNELS}[1]", "--kernels=2"]
        bench, others = [sys.executable, "-c", SMALL_BENCH], ["softmax", "histogram"]

    sanitizer, sanitized = find_sanitizer(), []
    obstacle = "" if sanitizer else NO_SANITIZER
    if sanitizer and is_rehearsal:
        obstacle = "compute-sanitizer needs a real driver, so nothing was checked."
    for tool in ("memcheck", "racecheck"):
        # XLA tries calls that it expects to fail. Its own allocator would hide each buffer's end in one large block.
        options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        options.append("--target-processes=application-only")  # Not the compilers.
        command = [sanitizer or "", *options, *pytest("--slow", "--kernels=4", *few, workers=0)]
        environment = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        sanitized.append(Step(f"compute-sanitizer {tool}", 40, command, read_sanitizer, environment, obstacle))
    return [
        Step("Value tests", 150, pytest(*values, workers=workers), read_results),
        Step("Random kernels", 70, pytest("--slow", *random, workers=workers), read_results),
        *sanitized,
        Step("Bench: matmul and attention", 55, [*bench, "matmul-tpu", "attention"], read_bench),
        Step("Bench: the suite", 100, [*bench, *others], read_bench),
    ]


def first_line(*command: str) -> str:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return done.stdout.strip().partition("\n")[0]


def setting(cores: int) -> list[str]:
    versions = {f"{x.name} {x.version}" for x in metadata.distributions() if PACKAGES.fullmatch(x.name or "")}
    return [
        f"- Started: {datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC",
        f"- Commit: {first_line('git', 'describe', '--always', '--dirty')}",
        f"- Host: {platform.platform()}, {cores} cores",
        f"- Driver: {first_line('nvidia-smi', '--query-gpu=driver_version', '--format=csv,noheader')}",
        f"- Python {platform.python_version()}, {', '.join(sorted(versions))}",
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=480, help="the deadline for all steps together (%(default)s)")
    options = parser.parse_args()
    if options.seconds <= SPARE_SECONDS:
        parser.error(f"--seconds must be more than {SPARE_SECONDS}")
    if options.report.is_dir() or not os.access(options.report.parent, os.W_OK):
        parser.error(f"cannot write {options.report}: --report must name a file in a writable folder")
    return options


def main() -> int:
    options = parse_arguments()
    deadline, cores = time.monotonic() + options.seconds - SPARE_SECONDS, len(os.sched_getaffinity(0))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    paths = [str(ROOT / "src"), str(ROOT / "tools"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ["JAX_PLATFORMS"] = "cuda,cpu"
    os.environ.pop("TILAX_BACKEND", None)  # It would put an interpreter in the place of the GPU.

    device = Step("Device", 40, [sys.executable, "-c", DESCRIBE_DEVICE], read_device)
    report = Report(options.report, "Tilax on a GPU", [device, *plan(min(cores, 16), is_rehearsal=False)])
    report.write()
    report.preface = setting(cores)
    try:
        with tempfile.TemporaryDirectory(prefix="tilax-") as cache:
            os.environ["TILAX_CACHE_DIR"] = cache  # So that the times to compile are real.
            run_step(device, report, deadline, ROOT)
            if device.status is not Status.PASSED:
                report.steps[1:] = [replace(step, obstacle="No GPU was found.") for step in report.steps[1:]]
            elif "mock" in device.reading.summary.lower():
                report.title, report.preface = "Tilax on a mock of a GPU", [MOCK_NOTICE, "", *report.preface]
                report.steps[1:] = plan(min(cores, 2), is_rehearsal=True)
            for step in report.steps[1:]:
                run_step(step, report, deadline, ROOT)
                print(f"{step.name}: {step.status.value}. {step.obstacle or step.reading.summary}", flush=True)
    except KeyboardInterrupt:
        print("Interrupted.")
    print(f"{report.title}. {report.verdict} The report is {report.path}.")
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
