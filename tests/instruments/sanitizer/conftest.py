import pytest


@pytest.fixture(autouse=True)
def writes_files(in_empty_folder):
    """Every test in this folder saves its kernels and arrays."""
