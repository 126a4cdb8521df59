import pytest

from shardrun.launcher.hardware import detect_hardware, load_hardware
from shardrun.launcher.hardware.catalogue import basic_entries, catalogue
from shardrun.launcher.hardware.libraries import import_problem
from shardrun.trainer.planning.device import card_of, cards, cards_like
from shardrun.trainer.run.files import write_json
from shardrun.trainer.util.errors import UserError


@pytest.mark.parametrize(
    ("name", "nodes", "gpus", "gib"),
    [
        ("a100-80gb", 1, 1, 80),
        ("8xH100-80GB", 1, 8, 80),
        ("4x8xh100-80gb", 4, 8, 80),
        ("2x4090", 1, 2, 24),
        ("l4x4", 1, 4, 22),
        ("t4-small", 1, 1, 15),
    ],
)
def test_names(name, nodes, gpus, gib):
    hardware = load_hardware(name)
    assert (hardware.nodes, len(hardware.devices), round(hardware.devices[0].memory / 2**30)) == (
        nodes,
        gpus,
        gib,
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("8xa100-80g", "Did you mean a100-80gb"), ("0xt4", "Unknown"), ("", "Unknown"), ("no.json", "no.json")],
)
def test_wrong_names(name, message):
    with pytest.raises(UserError, match=message):
        load_hardware(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", ["a100-80gb"]),
        ("a100", ["a100-40gb", "a100-80gb"]),
        ("nvidia_a100_80g", ["a100-80gb"]),
        ("NVIDIA A10G", ["a10g"]),
        ("NVIDIA A10", ["a10"]),
        ("NVIDIA A40", ["a40"]),
        ("NVIDIA RTX A6000", ["a6000"]),
        ("NVIDIA RTX A4000", []),
        ("NVIDIA L40", ["l40"]),
        ("NVIDIA L40S", ["l40s"]),
        ("NVIDIA H100 80GB HBM3", ["h100-80gb"]),
        ("h100 nvlink", ["h100-80gb"]),
        ("NVIDIA H100 PCIe", ["h100-pcie"]),
        ("nvidia_h100_80gb_pcie", ["h100-pcie"]),
        ("NVIDIA H100 NVL", ["h100-nvl"]),
        ("NVIDIA H200 NVL", ["h200-nvl"]),
        ("NVIDIA GH200 480GB", ["gh200-96gb", "gh200-144gb"]),
        ("NVIDIA GH200 144G HBM3e", ["gh200-144gb"]),
        ("NVIDIA B300 SXM6 AC", ["b300"]),
        ("AMD Instinct MI250X/MI250", ["mi250x"]),
        ("AMD Instinct MI300X", ["mi300x"]),
        ("Tesla V100-SXM2-32GB", ["v100-32gb"]),
        ("NVIDIA GeForce RTX 4090", ["rtx4090"]),
        ("NVIDIA RTX A1000", []),
        ("Quadro T400", []),
    ],
)
def test_the_names_that_drivers_and_clusters_use(text, expected):
    assert cards_like(text) == expected


@pytest.mark.parametrize("name", cards())
def test_a_card_is_found_by_its_own_name(name):
    assert card_of(load_hardware(name).devices[0]) == cards()[name]


def test_named_cards_have_their_own_links_and_types():
    assert [load_hardware(f"8x{name}").nvlink for name in ("h100", "h100-nvl", "a40")] == [True, False, False]
    amd = load_hardware("mi300x").devices[0]
    assert (amd.rocm, amd.bf16, amd.ampere_or_later) == (True, True, False)


def test_a_v100_is_listed_but_not_advised():
    assert "v100-32gb" in [entry.name for entry in basic_entries()]
    assert not [entry.name for entry in catalogue() if "v100" in entry.name]


def test_a_saved_profile_reads_back(tmp_path):
    hardware = detect_hardware()
    write_json(tmp_path / "node.json", hardware.model_dump(mode="json"))
    assert load_hardware(str(tmp_path / "node.json")) == hardware


def test_a_wrong_profile_names_the_key(tmp_path):
    (tmp_path / "node.yaml").write_text("name: x\ndevices: [{kind: cuda, name: x, memory: lots}]\n")
    with pytest.raises(UserError, match=r"node\.yaml is not a hardware profile: devices\.0\.memory"):
        load_hardware(str(tmp_path / "node.yaml"))


def test_a_library_that_is_present_but_broken_is_found_out(tmp_path, monkeypatch):
    (tmp_path / "built_for_another_torch.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert import_problem("built_for_another_torch") == "ImportError: undefined symbol"
    assert import_problem("json") is None
