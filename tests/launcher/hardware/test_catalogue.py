import pytest

from shardrun.launcher.hardware import detect_hardware, load_hardware
from shardrun.launcher.hardware.libraries import import_problem
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.run_folder import write_json
from shardrun.trainer.fit.device import cards_like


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
        ("NVIDIA L40S", ["l40s"]),
        ("Tesla V100-SXM2-32GB", ["v100-32gb"]),
        ("NVIDIA GeForce RTX 4090", ["rtx4090"]),
        ("NVIDIA RTX A1000", []),
        ("Quadro T400", []),
    ],
)
def test_the_names_that_drivers_and_clusters_use(text, expected):
    assert cards_like(text) == expected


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
