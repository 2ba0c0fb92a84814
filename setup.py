"""Builds libvkrun_mgpu.so and libvkrun_layer.so. Everything else is in pyproject.toml."""

import glob
import json
import os
import shutil
import sys

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HEADER = "runtime_c/vkrun_mgpu.h"


class BuildLibrary(build_ext):
    """Each is a plain shared library, and no Python module. That of mgpu comes with a header."""

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        if self.editable_mode:
            python = json.dumps(sys.executable, ensure_ascii=False)
            extension.define_macros.append(("VKRUN_EDITABLE_PYTHON", python))
        self.force = True
        super().build_extension(extension)
        if extension is library:
            shutil.copy(HEADER, os.path.dirname(self.get_ext_fullpath(extension.name)))


library = Extension(
    "vkrun.mgpu.libvkrun_mgpu",
    sources=[f"runtime_c/{name}.c" for name in ("shim", "forks", "interpreter", "preload")],
    libraries=["dl", "pthread"],
    extra_compile_args=["-fvisibility=hidden"],
    # Python cannot be unloaded, so neither can the library that it calls back.
    extra_link_args=["-Wl,-soname,libvkrun_mgpu.so", "-Wl,-z,nodelete"],
    optional=True,
)
layer = Extension(
    "vkrun.devtools.applications.libvkrun_layer",
    sources=sorted(glob.glob("runtime_c/layer/*.c")),
    libraries=["pthread"],
    extra_compile_args=["-fvisibility=hidden"],
    extra_link_args=["-Wl,-z,nodelete"],  # The loader unloads it, but its fork handlers stay.
    optional=True,
)
setup(
    ext_modules=[library, layer] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildLibrary},
)
