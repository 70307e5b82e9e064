import pytest

from distlog.logger.health.probes.peak_flops import dense_bf16_flops


@pytest.mark.parametrize(
    ("name", "multiprocessors", "flops_per_cycle", "boost_mhz"),
    [
        ("NVIDIA A100-SXM4-80GB", 108, 2048, 1410),
        ("NVIDIA H100 80GB HBM3", 132, 4096, 1830),
        ("NVIDIA H100 PCIe", 114, 4096, 1620),
        ("NVIDIA A40", 84, 1024, 1740),
        ("NVIDIA L4", 58, 1024, 2040),
        ("NVIDIA L40", 142, 512, 2490),
        ("NVIDIA GeForce RTX 4090", 128, 512, 2520),
        ("AMD Instinct MI300X", 304, 2048, 2100),
    ],
)
def test_a_figure_is_what_the_cards_tensor_cores_can_do(
    name, multiprocessors, flops_per_cycle, boost_mhz
):
    """A sparse figure would be twice this, and one without tensor cores a fraction of it."""
    peak = multiprocessors * flops_per_cycle * boost_mhz * 1e6
    assert dense_bf16_flops(name) == pytest.approx(peak, rel=0.01)


def test_a_name_is_matched_by_whole_words():
    assert dense_bf16_flops("NVIDIA H20-3e") < dense_bf16_flops("NVIDIA H200 NVL") / 2
    assert dense_bf16_flops("NVIDIA H200 NVL") < dense_bf16_flops("NVIDIA H200")
    assert dense_bf16_flops("NVIDIA L40") < dense_bf16_flops("nvidia l40s")


@pytest.mark.parametrize(
    "name",
    [
        "",
        "Tesla V100-SXM2-16GB",
        "NVIDIA RTX A4000",
        "NVIDIA RTX A1000",
        "NVIDIA A10G",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA H100 80GB HBM3 MIG 3g.40gb",
        "GRID A100-4C",
    ],
)
def test_an_unknown_card_or_a_slice_has_no_figure(name):
    assert dense_bf16_flops(name) is None
