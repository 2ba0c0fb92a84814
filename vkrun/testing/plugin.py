"""The pytest plugin. Pytest loads it everywhere, so it imports nothing heavy until it is used."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from vkrun.base.errors import Error, MissingFeatureError
from vkrun.cases.case import CASE_SUFFIX, Case

if TYPE_CHECKING:
    from vkrun.api.cases import LoadedKernels
    from vkrun.api.device import Device


class _Setup(NamedTuple):
    """One device and one backend, on which a test runs."""

    id: str
    device: int | str | None
    backend: str | None


_CHOICES = pytest.StashKey[list[_Setup]]()
_DEVICES = pytest.StashKey["dict[_Setup, Device]"]()
_KERNELS: "pytest.StashKey[LoadedKernels]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vkrun")
    group.addoption(
        "--vk-device",
        action="append",
        metavar="INDEX|NAME|all",
        help="for case files and vk_device; repeatable (default: VKRUN_DEVICE, else all)",
    )
    group.addoption(
        "--vk-backend",
        action="append",
        choices=["auto", "kompute", "vulkan"],
        help="a backend for them; repeatable (default: VKRUN_BACKEND, else auto)",
    )
    group.addoption(
        "--vk-check",
        action="store_true",
        help="fail a test in whose launches the sanitizer finds a fault (as VKRUN_CHECK=1)",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Set VKRUN_CHECK for --vk-check, which also reaches a test's own devices and children."""
    if config.getoption("vk_check") and os.environ.get("VKRUN_CHECK") != "nan":
        patch = pytest.MonkeyPatch()
        patch.setenv("VKRUN_CHECK", "1")
        config.add_cleanup(patch.undo)


def _choices(config: pytest.Config) -> list[_Setup]:
    """Return the setups to test on. A missing device stays, so that its tests say why they fail."""
    if _CHOICES not in config.stash:
        backends = config.getoption("vk_backend") or [None]
        config.stash[_CHOICES] = [
            _Setup(f"{name}-{backend}" if backend else name, device, backend)
            for device, name in _devices(config.getoption("vk_device")).items()
            for backend in dict.fromkeys(backends)
        ]
    return config.stash[_CHOICES]


def _devices(wanted: list[str] | None) -> dict[int | str | None, str]:
    """Return a test id for each device. A given name is kept, so that all workers agree."""
    from vkrun.backends import selection

    wanted = wanted or [os.environ.get("VKRUN_DEVICE") or "all"]
    if "all" not in wanted:
        return {name: name for name in wanted}
    try:
        present = selection.devices()
    except Error:
        return {None: "no-device"}
    names = [info.name.split(" ")[0].lower() for info in present]
    return {i: name if names.count(name) == 1 else f"{name}{i}" for i, name in enumerate(names)}


def _open(config: pytest.Config, choice: _Setup) -> "Device":
    from vkrun.api.device import Device

    opened = config.stash.setdefault(_DEVICES, {})
    if choice not in opened or not opened[choice].engine.is_usable:
        try:
            opened[choice] = Device(choice.device, backend=choice.backend)
        except Error as error:
            raise pytest.fail.Exception(f"vkrun: {error}", pytrace=False) from None
    return opened[choice]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "vk_device" in metafunc.fixturenames:
        choices = _choices(metafunc.config)
        metafunc.parametrize("vk_device", choices, ids=[c.id for c in choices], indirect=True)


@pytest.fixture
def vk_device(request: pytest.FixtureRequest) -> "Device":
    """Return a vkrun.Device. The test runs once for each --vk-device and --vk-backend."""
    return _open(request.config, request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    except MissingFeatureError as error:
        if isinstance(item, _CaseItem) or "vk_device" in getattr(item, "fixturenames", ()):
            pytest.skip(str(error))
        raise


pytest_runtest_setup = pytest_runtest_call  # A fixture may load the kernel.


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name.endswith(CASE_SUFFIX):
        collector: pytest.Collector = _CaseFile.from_parent(parent, path=file_path)
        return collector
    return None


class _CaseFile(pytest.File):
    """A case file, as pytest collects it."""

    def collect(self) -> Iterator[pytest.Item]:
        from vkrun.cases import casefile

        try:
            cases = casefile.read_cases(self.path)
        except Error as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            for choice in _choices(self.config):
                name = ascii(f"{case.name}[{choice.id}]")[1:-1]
                yield _CaseItem.from_parent(self, name=name, case=case, choice=choice)


class _CaseItem(pytest.Item):
    """One case on one setup."""

    def __init__(self, *, case: Case, choice: _Setup, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._case, self._choice = case, choice

    def runtest(self) -> None:
        from vkrun.api.cases import LoadedKernels, prepare_case

        loaded = self.config.stash.setdefault(_KERNELS, LoadedKernels())
        if mismatches := prepare_case(self._case, _open(self.config, self._choice), loaded).run():
            pytest.fail("\n".join(mismatch.report() for mismatch in mismatches), pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, Error):
            return f"vkrun: {excinfo.value}"
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
