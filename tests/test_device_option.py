import numpy as np
import pytest

import fitdoctor as fd
from fitdoctor.cli import main
from fitdoctor.numerics.gpu import devices
from fitdoctor.numerics.solvers.learned_kernel.backend import CPU_BACKEND


@pytest.mark.parametrize("family", ["kernel", "kernel_svm", "learned_kernel"])
def test_diagnose_passes_device_to_kernel_estimators(family, monkeypatch):
    requested = set()
    monkeypatch.setattr(devices, "find_cuda_error", lambda: None)
    monkeypatch.setattr("fitdoctor.estimators.kernel_parameters.get_upload", requested.add)
    monkeypatch.setattr(
        "fitdoctor.estimators.learned_kernel.get_array_backend", lambda device: requested.add(device) or CPU_BACKEND
    )
    X = np.random.default_rng(0).normal(size=(80, 2))
    diagnosis = fd.diagnose(X, X[:, 0] * X[:, 1] > 0, model=family, effort="quick", device="cuda")
    assert requested == {"cuda"}
    assert not diagnosis.model.why_unsaved


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("family", ["kernel", "kernel_svm", "learned_kernel"])
def test_model_diagnosed_on_a_gpu_saves_and_matches_the_cpu(family, tmp_path):
    X = np.random.default_rng(0).normal(size=(1500, 3))
    y = X[:, 0] * X[:, 1] + 0.3 * X[:, 2] > 0
    model, expected = (
        fd.diagnose(X[:1000], y[:1000], model=family, effort="quick", device=device).model for device in ("cuda", "cpu")
    )
    model.save(tmp_path / "model.fitdoctor")
    assert np.mean(fd.load(tmp_path / "model.fitdoctor").predict(X[1000:]) == expected.predict(X[1000:])) > 0.98


@pytest.mark.parametrize(("device", "message"), [("cuda", "requires an NVIDIA GPU"), ("gpu", "'cpu' or 'cuda'")])
def test_device_is_checked_before_the_file_is_read(device, message, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(devices, "find_cuda_error", lambda: "there is none")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["diagnose", "absent.csv", "--target", "y", "--device", device])
    assert message in capsys.readouterr().err
