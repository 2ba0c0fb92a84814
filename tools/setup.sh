#!/usr/bin/env bash
# The steps of the Makefile that install things. usage: setup.sh STEP
set -euo pipefail
cd "$(dirname "$0")/.."

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
is_installed() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }
is_offered() { apt-cache show "$1" >/dev/null 2>&1; }

# Packages that this distribution does not have are passed over, and the tests that need them skip.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu: see docs/install.md." >&2
    exit 1
  fi
  mkdir -p .tools && touch .tools/not-offered
  local missing=() offered=() package
  for package in "$@"; do
    is_installed "$package" || grep -qx "$package" .tools/not-offered || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing with apt-get: ${missing[*]}"
  as_root apt-get update -qq
  for package in "${missing[@]}"; do
    if is_offered "$package"; then
      offered+=("$package")
    else
      echo "This distribution has no $package; going on without it." >&2
      echo "$package" >>.tools/not-offered
    fi
  done
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    "${offered[@]}" >/dev/null
}

build_kompute() {
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "vkrun needs Python 3.11 or later: try 'make PYTHON=python3.11'." >&2
    exit 1
  fi
  [ -x .venv/bin/pip ] || "$python" -m venv .venv
  echo "Building Kompute (kp) into .venv, which takes about two minutes"
  # Only its metadata and Debian's old pybind11 tie it to NumPy 1, so both are replaced.
  local source
  source=$(mktemp -d)
  .venv/bin/pip install --quiet 'pybind11>=2.12,<3' setuptools wheel
  .venv/bin/pip download --quiet --no-deps --no-binary kp --no-build-isolation --dest "$source" kp==0.9.0
  tar -x -f "$source"/kp-0.9.0.tar.gz -C "$source"
  sed -i 's/numpy<2.0.0/numpy/' "$source"/kp-0.9.0/setup.py
  # Without the environment first on PATH, CMake may build for another Python. Without the last
  # option, Kompute loads the validation layer wherever there is one. pip's cache knows of neither.
  VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH KOMPUTE_PYTHON_NUM_PARALLEL_THREADS=$(nproc) \
    KOMPUTE_OPT_USE_BUILT_IN_VULKAN_HEADER=OFF KOMPUTE_OPT_USE_BUILT_IN_FMT=OFF \
    KOMPUTE_OPT_USE_BUILT_IN_PYBIND11=OFF KOMPUTE_OPT_INSTALL=OFF \
    KOMPUTE_OPT_DISABLE_VK_DEBUG_LAYERS=ON \
    pybind11_DIR=$(.venv/bin/python -m pybind11 --cmakedir) \
    .venv/bin/pip wheel --quiet --no-cache-dir --no-deps --no-build-isolation \
    --wheel-dir .tools/wheels "$source"/kp-0.9.0
  .venv/bin/pip install --quiet --force-reinstall --no-deps .tools/wheels/kp-0.9.0-*.whl
  rm -r "$source"
}

# SwiftShader comes only inside Chromium's package, which need not be installed for it.
unpack_swiftshader() {
  [ ! -e .tools/swiftshader/vk_swiftshader_icd.json ] || return 0
  is_offered chromium-common || as_root apt-get update -qq
  if ! is_offered chromium-common; then
    echo "This distribution has no chromium-common; going on without SwiftShader." >&2
    return 0
  fi
  echo "Unpacking SwiftShader from Debian's chromium-common into .tools"
  local folder
  folder=$(mktemp -d) && chmod 777 "$folder"
  (cd "$folder" && { apt-get download -qq chromium-common ||
    { as_root apt-get update -qq && apt-get download -qq chromium-common; }; })
  dpkg -x "$folder"/*.deb "$folder"
  mkdir -p .tools/swiftshader
  cp "$folder"/usr/lib/chromium/{libvk_swiftshader.so,vk_swiftshader_icd.json} .tools/swiftshader
  rm -r "$folder"
}

# The first Mesa whose AMD compiler has cooperative matrices is in Debian 12's backports. They are
# read through lists of our own, so that the system's sources stay as they are.
unpack_newer_radv() {
  [ ! -e .tools/radv/radeon_icd.json ] || return 0
  local folder mirror
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Codename: bookworm' 'Origin: Debian' | sed -n 1p)
  [ -n "$mirror" ] || return 0
  echo "Unpacking Mesa 25's AMD driver from Debian's backports into .tools"
  folder=$(mktemp -d) && chmod 777 "$folder" && mkdir -p "$folder/lists/partial"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" \
    >"$folder/backports.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$folder/backports.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder" -o Dir::State::status=/dev/null)
  "${apt[@]}" update
  (cd "$folder" && "${apt[@]}" download mesa-vulkan-drivers libdrm2 libdrm-amdgpu1)
  for package in "$folder"/*.deb; do dpkg -x "$package" "$folder"; done
  mkdir -p .tools/radv
  cp -P "$folder"/usr/lib/*/{libvulkan_radeon.so,libdrm*.so*} .tools/radv
  sed 's|"library_path": ".*"|"library_path": "./libvulkan_radeon.so"|' \
    "$folder"/usr/share/vulkan/icd.d/radeon_icd*.json >.tools/radv/radeon_icd.json
  rm -r "$folder"
}

install_current_lavapipe() {
  if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba; going on without a current lavapipe." >&2
    return 0
  fi
  if [ ! -e .tools/conda/bin/spirv-val ]; then
    echo "Installing a current lavapipe, validation layer and SPIR-V tools into .tools"
    micromamba create -y -q -p "$PWD/.tools/conda" -c conda-forge mesa-lavapipe \
      vulkan-validation-layers spirv-tools glslang spirv-headers=1.4.350.0
  fi
  # The layer's manifest names its library without a path.
  mkdir -p .tools/layers
  sed "s|\"libVkLayer|\"../conda/lib/libVkLayer|" \
    .tools/conda/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json \
    >.tools/layers/validation.json
}

case $1 in
runtime-packages)
  install_packages python3-venv python3-dev g++ cmake libvulkan-dev mesa-vulkan-drivers \
    libfmt-dev glslang-tools
  ;;
test-packages)
  install_packages git spirv-tools spirv-cross vulkan-validationlayers mlir-22-tools llvm-22-tools \
    libdrm-dev
  ;;
kompute) build_kompute ;;
drivers)
  unpack_swiftshader
  unpack_newer_radv
  install_current_lavapipe
  ;;
esac
