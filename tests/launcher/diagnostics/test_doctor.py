import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shardrun.launcher.diagnostics import doctor
from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.hardware.nvidia import Driver, Gpu

A100, CPU = load_hardware("a100-80gb"), load_hardware("cpu-basic")


def test_a_real_all_reduce():
    finding = doctor.check_all_reduce(doctor.detect_hardware(), None)
    assert finding.state == "ok"
    assert "the sum is right" in finding.detail


def test_versions_that_disagree_are_named_with_the_remedy(tmp_path, monkeypatch):
    (info := tmp_path / "picky-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(
        "Name: picky\nVersion: 1.0\nRequires-Dist: torch<1\nRequires-Dist: x; extra == 'y'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    finding = doctor.check_versions(("picky",))
    assert (finding.state, finding.remedy) == ("failed", "pip install 'torch<1'")
    assert doctor.check_versions(("torch",)).state == "ok"


@pytest.mark.parametrize(
    ("torch_cuda", "hardware", "state", "words"),
    [
        ("12.8", A100, "ok", "runs"),
        ("13.0", A100, "failed", "up to CUDA 12.4"),
        (None, CPU, "warning", "CPU build"),
        ("12.8", CPU, "warning", "visible"),
    ],
)
def test_the_driver_against_torch(torch_cuda, hardware, state, words):
    finding = doctor.check_driver(
        Driver("550.54", (12, 4), [Gpu("GPU-1", A100.devices[0])]), torch_cuda, hardware
    )
    assert (finding.state, words in finding.detail, finding.remedy is None) == (state, True, state == "ok")


def test_a_missing_compiler_and_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "install g++" in doctor.check_compiler(CPU).remedy
    states = [
        doctor.check_space("disk", tmp_path / "new", wanted, "Free some.").state for wanted in (1, 2**60)
    ]
    assert states == ["ok", "warning"]


@pytest.mark.parametrize(("status", "state"), [(200, "ok"), (503, "warning")])
def test_the_hub(monkeypatch, status, state):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
        assert doctor.check_hub().state == state


def test_triton_needs_a_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    assert "gcc" not in (doctor.check_triton_compiler().remedy or "")
    monkeypatch.setenv("CC", "no-such-compiler")
    finding = doctor.check_triton_compiler()
    assert finding.state == "warning"
    assert finding.remedy.startswith("Set execution.kernels=plain, or install gcc")


def test_a_missing_reader_is_a_warning_and_no_conflict(monkeypatch):
    installed = doctor.installed_version
    monkeypatch.setattr(doctor, "installed_version", lambda name: None if name == "nltk" else installed(name))
    assert "nltk" not in doctor.check_versions(("shardrun",)).detail
    (finding,) = doctor.check_readers()
    assert (finding.name, finding.state) == ("nltk", "warning")
    assert finding.remedy.endswith("pip install nltk")
