#!/usr/bin/env bash
# Every check, once `make test` has set things up.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH

ruff format --check
ruff check
mypy
lint-imports --no-logo

# The two lavapipes cannot share a process, so the tests that use a device run again for the newer.
current=$(echo "$PWD"/.tools/conda/share/vulkan/icd.d/lvp_icd*.json)
if [ -e "$current" ]; then
  # The layer needs its own libstdc++. After the system's, the loader would skip it in silence.
  VK_ICD_FILENAMES=$current VK_LAYER_PATH=$PWD/.tools/layers PATH=$PWD/.tools/conda/bin:$PATH \
    LD_PRELOAD=$PWD/.tools/conda/lib/libstdc++.so.6 pytest -q -n auto -m device
elif [ -n "${CI:-}" ]; then
  echo "CI needs micromamba, for a current lavapipe." >&2
  exit 1
fi
pytest -q -n auto
