from tests.kernels.conftest import in_empty_folder, on_each_device  # noqa: F401
