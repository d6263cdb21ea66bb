# The latest release of each framework on CPU ranks, through its adapter and through the drop-in.

FRAMEWORK_SITE := $(abspath $(BUILD)/frameworks)
INSTALL_FRAMEWORKS = $(PYTHON) -m pip install -q --no-compile --no-warn-conflicts --only-binary :all:

.PHONY: test-frameworks

# --no-deps, since the frameworks would replace PyTorch. megatron-core has no wheel for Python 3.11,
# and the tests do not load its one compiled module.
$(FRAMEWORK_SITE)/installed: tests/frameworks/requirements.txt
	@rm -rf $(@D)
	$(INSTALL_FRAMEWORKS) --target $(@D)/dependencies -r $<
	$(INSTALL_FRAMEWORKS) --target $(@D) --no-deps torchtitan spmd-types torch-remat sglang vllm
	$(INSTALL_FRAMEWORKS) --target $(@D) --no-deps --python-version 3.12 --ignore-requires-python \
	    megatron-core
	@touch $@

test-frameworks: site $(FRAMEWORK_SITE)/installed
	@$(PYTHON) -m pip list --disable-pip-version-check --path $(FRAMEWORK_SITE)
	PYTHONPATH=$(SITE):$(abspath tests/torch):$(FRAMEWORK_SITE):$(FRAMEWORK_SITE)/dependencies \
	    $(PYTHON) -m pytest -q tests/frameworks $(PYTEST_ARGS)
