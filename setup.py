"""Builds libvkrun_mgpu.so. Everything else is in pyproject.toml."""

import json
import os
import shutil
import sys

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HEADER = "runtime_c/vkrun_mgpu.h"


class BuildLibrary(build_ext):
    """It is a plain shared library, with its header beside it, and no Python module."""

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        if self.editable_mode:
            python = json.dumps(sys.executable, ensure_ascii=False)
            extension.define_macros.append(("VKRUN_EDITABLE_PYTHON", python))
        self.force = True
        super().build_extension(extension)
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
setup(
    ext_modules=[library] if sys.platform == "linux" else [], cmdclass={"build_ext": BuildLibrary}
)
