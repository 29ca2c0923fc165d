"""Attributes of some GPUs, as the CUDA runtime reports them."""

from xpca._backends.card import Card

FIELDS = (
    "compute_capability",
    "multiprocessor_count",
    "clock_hz",
    "memory_bytes",
    "memory_clock_hz",
    "memory_bus_bits",
    "float64_slowdown",
)
SPECIFICATIONS = {
    name: {"name": name, **dict(zip(FIELDS, values, strict=True))}
    for name, values in {
        "H100": ((9, 0), 132, 1_980_000_000, 80 * 2**30, 2_619_000_000, 5120, 2),
        "A100": ((8, 0), 108, 1_410_000_000, 40 * 2**30, 1_215_000_000, 5120, 2),
        "P100": ((6, 0), 56, 1_329_000_000, 16 * 2**30, 715_000_000, 4096, 2),
        "RTX 3060": ((8, 6), 28, 1_777_000_000, 12 * 2**30, 7_501_000_000, 192, 64),
    }.items()
}


def make_card(name):
    return Card.from_specification(**SPECIFICATIONS[name])
