"""A card's peak speed, from its name."""

import re

# Dense BF16 on tensor cores, in TFLOP/s. The first entry whose words are all in the name counts.
# None marks a variant that is slower than the entry that it would otherwise match.
_TERAFLOPS = {
    "MIG": None,
    "LAPTOP": None,
    "4090 D": None,
    "3090 TI": None,
    "A100": 312,
    "H100 PCIE": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H20": 148,
    "B200": 2250,
    "B300": 2250,
    "GB200": 2500,
    "GB300": 2500,
    "L4": 121,
    "L40": 181,
    "L40S": 362,
    "A10": 125,
    "A40": 149.7,
    "RTX A6000": 154.8,
    "RTX 3090": 71,
    "RTX 4090": 165,
    "MI250X": 191.5,  # one of its two dies, which is what torch calls a device
    "MI300X": 1300,
    "MI325X": 1300,
    "MI355X": 2500,
}
# A virtual card, such as "A100-4C" or "H100XM-1-10C", is a share of a real one.
_VIRTUAL = re.compile(r"-\d+[ABCQ]$")


def dense_bf16_flops(card_name: str) -> float | None:
    """FLOP/s, or None for an unknown card or a slice of one.

    >>> dense_bf16_flops("NVIDIA L40S") / 1e12
    362.0
    """
    if _VIRTUAL.search(card_name):
        return None
    words = set(re.findall(r"[A-Z0-9]+", card_name.upper()))
    teraflops = next((t for name, t in _TERAFLOPS.items() if words.issuperset(name.split())), None)
    return None if teraflops is None else teraflops * 1e12
