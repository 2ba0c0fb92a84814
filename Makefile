# `make run` and `make test` set up all that they need on Debian or Ubuntu. See README.md.
SETUP := bash tools/setup.sh
BIN := $(CURDIR)/.venv/bin
# The other editable mode adds an import hook, which slows every start of Python.
INSTALL := "$(BIN)/pip" install --quiet --config-settings editable_mode=compat --editable

.PHONY: run gpu-report test test-quick test-exporters test-setup runtime-packages test-packages

run: .venv/vkrun.done
	"$(BIN)/vkrun" shaders/add.comp --backend kompute -v \
	  --args 4xf32=1,2,3,4 4xf32=10 4xf32 --grid 1 --expect c:11,12,13,14

test: test-packages
	@$(MAKE) --no-print-directory -j2 test-setup
	@bash tools/test.sh

test-quick: test-packages
	@$(MAKE) --no-print-directory -j2 test-setup
	@bash tools/test.sh quick

# The tests that need PyTorch, ONNX and torch-mlir, which take a gigabyte.
test-exporters: test-packages .venv/exporters.done
	PATH="$(BIN):$$PATH" "$(BIN)/pytest" -q -n auto tests/exporters

gpu-report: .venv/dev.done
	PATH="$(BIN):$$PATH" "$(BIN)/python" benchmarks/gpu_report.py gpu-report.md

test-setup: .venv/dev.done .tools/drivers.done

runtime-packages:
	@$(SETUP) runtime-packages

test-packages: runtime-packages
	@$(SETUP) test-packages

.venv/kompute.done: | runtime-packages
	@$(SETUP) kompute
	@touch $@

.venv/vkrun.done: .venv/kompute.done pyproject.toml setup.py $(wildcard runtime_c/*.[ch] runtime_c/*/*)
	$(INSTALL) '.[kompute,mlir,slang]' wgpu
	@"$(BIN)/python" -m compileall -q vkrun
	@touch $@

.venv/dev.done: .venv/vkrun.done
	$(INSTALL) '.[kompute,mlir,plot,images,slang,dev]'
	@touch $@

.venv/exporters.done: .venv/dev.done tests/exporters/requirements.txt
	"$(BIN)/pip" install --quiet --no-compile --requirement tests/exporters/requirements.txt
	@touch $@

.tools/drivers.done: tools/setup.sh
	@$(SETUP) drivers
	@touch $@
