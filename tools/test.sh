#!/usr/bin/env bash
# Every check, once `make test` has set things up. With `quick`, a sample of them on one driver.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # Each run of pytest would otherwise compile all the tests again.

ruff format --check
ruff check
lint-imports --no-logo
if [ "${1:-}" = quick ]; then
  mypy
  VK_ICD_FILENAMES=${VK_ICD_FILENAMES:-$(echo /usr/share/vulkan/icd.d/lvp_icd*.json)} \
    TESTS_QUICK=1 exec pytest -q -n auto
fi
printf '%s\n' linux darwin win32 | xargs -P 3 -I {} mypy --platform {} --cache-dir .mypy_cache/{}

# The runs below share what they compile.
TESTS_CACHE_DIR=$(mktemp -d)
export TESTS_CACHE_DIR
trap 'rm -r "$TESTS_CACHE_DIR"' EXIT

# The two lavapipes cannot share a process, so the tests that use a device run again for the newer.
current=$(echo "$PWD"/.tools/conda/share/vulkan/icd.d/lvp_icd*.json)
if [ -e "$current" ]; then
  # The layer needs its own libstdc++. After the system's, the loader would skip it in silence.
  (
    export VK_ICD_FILENAMES=$current VK_LAYER_PATH=$PWD/.tools/layers PATH=$PWD/.tools/conda/bin:$PATH
    export LD_PRELOAD=$PWD/.tools/conda/lib/libstdc++.so.6
    pytest -q -n auto -m device --ignore tests/compilers/mlir --ignore tests/compilers/reference
    # The driver's optimiser, or its vector loads, matter to these. The compiler's other tests come next.
    loads=tests/compilers/mlir/strategies/test_vector_loads.py
    pytest -q -n auto -m device -k 'not gpu-' $loads tests/compilers/mlir/strategies/test_schedules.py \
      tests/compilers/mlir/{codegen/math/test_floats,codegen/ops/test_integers,dispatch/test_quantized_weights,strategies/test_packed_weights,test_models}.py
    # All that we lower must be clean. Optimising each checked kernel would take most of the time.
    GALLIVM_PERF=nopt TESTS_CHECK=1 TESTS_SEEDS=2 pytest -q -n auto -m device tests/compilers/{mlir,reference} \
      --ignore=$loads --ignore=tests/compilers/mlir/{test_compiler,test_refusals,strategies/test_registry}.py
    for profile in nvidia amd intel mali; do
      TESTS_SIMULATE=$profile pytest -q -n auto tests/backends/test_conformance.py \
        tests/runtime/launch/test_recent.py tests/backends/test_vulkan.py::test_a_missing_barrier_would_be_seen
    done
  )
  mutants=tests/instruments/sanitizer/test_mutants.py
elif [ -n "${CI:-}" ]; then
  echo "CI needs micromamba, for a current lavapipe." >&2
  exit 1
fi
# The current lavapipe has optimised the sanitizer's kernels. Here that would take most of the time.
# It has also met the mutants, which test the sanitizer and no driver.
GALLIVM_PERF=nopt pytest -q -n auto tests/instruments/sanitizer ${mutants:+--ignore "$mutants"}
TESTS_SEEDS=${TESTS_SEEDS:-3} pytest -q -n auto --ignore tests/instruments/sanitizer
python -m tools.gpu_compilers
