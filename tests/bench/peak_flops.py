"""The share of a GPU's peak that a run reaches, also known as MFU."""

import re
from functools import cache

# NVIDIA's figures for dense bfloat16 products, in TFLOP/s. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
}


def peak_flops(gpu: str) -> float | None:
    """None for a GPU that is not listed, and for a MIG instance, which is a part of one."""
    known = [peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", gpu)]
    return 1e12 * known[0] if known and "MIG" not in gpu else None


@cache
def flops_at_full_size(workload: str) -> float:
    from peer_models import flops_per_item  # It takes seconds, and only GPUs need it.

    return flops_per_item(workload, full_size=True)


def share_of_peak(workload: str, items_per_second_and_gpu: float, gpu: str) -> float | None:
    peak = peak_flops(gpu)
    return None if peak is None else flops_at_full_size(workload) * items_per_second_and_gpu / peak
