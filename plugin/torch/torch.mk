# The PyTorch package: its C entry points, the libraries in its wheel, and its tests.

LIBRARY_SOURCES += plugin/torch/route_arrays.c plugin/torch/options.c
LIBRARY_SOURCES += $(if $(filter 1,$(CUDA)),plugin/torch/allocator.c)

PYTHON ?= python3
PYTHON_REQUIREMENTS := tests/torch/requirements.txt
SITE := $(abspath $(BUILD)/site)

.PHONY: wheel-libraries wheels site build-test-torch test-torch bench-torch lint-python python-abi

# For plugin/torch/hatch_build.py.
wheel-libraries: $(BUILD)/wheel/$(notdir $(LIBRARY)) $(BUILD)/wheel/ferry-reload.so

$(BUILD)/wheel/%.so: $(BUILD)/%.so
	@mkdir -p $(@D)
	$(call quiet,STRIP) strip --strip-debug -o $@ $<

AUDITWHEEL := $(abspath $(BUILD)/auditwheel)

$(AUDITWHEEL):
	$(PYTHON) -m pip install -q --no-compile --target $@ auditwheel patchelf

# auditwheel checks the libraries' dependencies, and chooses the oldest manylinux tag that they allow.
wheels: wheel-libraries | $(AUDITWHEEL)
	@rm -rf $(BUILD)/untagged
	$(PYTHON) -m pip wheel -q --no-deps -w $(BUILD)/dist plugin/torch/deep-ep
	BUILD=$(BUILD) $(PYTHON) -m pip wheel -q --no-deps -w $(BUILD)/untagged .
	PATH="$(AUDITWHEEL)/bin:$$PATH" PYTHONPATH=$(AUDITWHEEL) \
	    $(PYTHON) -m auditwheel repair -w $(BUILD)/dist $(BUILD)/untagged/*.whl

# Tests import both distributions as pip installs them.
site: wheel-libraries
	@rm -rf $(SITE)
	BUILD=$(BUILD) $(PYTHON) -m pip install -q --no-deps --no-build-isolation --no-compile \
	    --target $(SITE) . plugin/torch/deep-ep

# Python cannot load a sanitised library.
SUITES += $(if $(SANITIZE),,test-torch)
build-test-torch: wheel-libraries

test-torch: build-test-torch
	@if $(PYTHON) -c 'import hatchling, pytest, torch' 2>/dev/null; then \
	    $(MAKE) --no-print-directory site && PYTHONPATH=$(SITE) $(PYTHON) -m pytest -q $(PYTEST_ARGS); \
	else \
	    echo "SKIPPED: the PyTorch tests need: $(PYTHON) -m pip install -r $(PYTHON_REQUIREMENTS)"; \
	fi

bench-torch: site $(BUILD)/ferry-perf
	PYTHONPATH=$(SITE) $(PYTHON) tests/perf/torch_bench.py $(BUILD)/ferry-perf

# _abi.py is committed, so that building a wheel needs no C parser. A test checks that it is current.
python-abi:
	$(PYTHON) plugin/torch/generate_abi.py

lint-python:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
