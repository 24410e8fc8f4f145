"""The suites that JAX has: the same workloads, with other contenders."""

from dataclasses import replace

from octavo.cli.bench.suites import SUITES as TORCH_SUITES
from octavo.cli.bench.suites import Suite

TORCH = "octavo-torch"


def _suite(name: str, tasks: dict[str, str], *rivals: str) -> Suite:
    rivals = (*rivals, TORCH)
    contenders, metrics = (*rivals, "octavo"), ("host_us",)
    suite = replace(TORCH_SUITES[name], contenders=contenders, rivals=rivals, on_request=())
    return replace(suite, tasks=tasks, metrics=metrics, repeats=5)


SUITES = {
    "gemm": _suite("gemm", {"forward": "Dense GEMM, BF16 out"}, "xla-bf16"),
    "grouped": _suite(
        "grouped",
        {"forward": "Grouped GEMM, forward", "wgrad": "Grouped weight gradient, BF16 out"},
        "ragged-dot",
        "pallas-bf16",
    ),
    "moe": _suite(
        "moe", {"step": "MoE experts, forward and backward; errors are relative to octavo-none"}, "octavo-none"
    ),
}
