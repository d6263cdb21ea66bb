# Checks the Spin models of the protocols (tests/model/cases).
# MODELS=net_peer selects the cases that contain that text.

ifeq ($(SANITIZE),)
SUITES += test-model
TEST_PACKAGES += spin
endif

.PHONY: build-test-model test-model
build-test-model:

test-model:
ifneq ($(shell command -v spin),)
	@grep '^[a-z].*$(MODELS)' tests/model/cases | \
	    CC='$(CC)' xargs -L1 -P"$$(nproc)" tests/model/check $(BUILD)/model
else
	@echo "SKIPPED: the models of the protocols need spin"
endif
