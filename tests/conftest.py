import os
import signal
from pathlib import Path

import pytest

from fitdoctor.numerics.gpu.devices import find_cuda_error

DATA = Path(os.environ.get("FITDOCTOR_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def data():
    """Look up a reference data file by its relative name, skipping the test where it is absent."""

    def find_data_file(name):
        if not (DATA / name).exists():
            pytest.skip(f"the reference data file {name} is absent (set FITDOCTOR_DATA to its directory)")
        return DATA / name

    return find_data_file


@pytest.fixture
def cuda():
    """Skip the test unless a GPU can be used."""
    if error := find_cuda_error():
        pytest.skip(f"requires an NVIDIA GPU, but {error}")


def pytest_make_parametrize_id(val):
    """Compressed bytes hold a timestamp, and parallel workers must agree on every test's name."""
    return "bytes" if isinstance(val, bytes) else None


def pytest_configure():
    """A shell's background jobs ignore Ctrl-C, and the tests that send one would wait forever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
