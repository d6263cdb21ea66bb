# The manual's examples, and the names that it cites. test-torch runs its Python blocks.

SUITES += test-docs

.PHONY: build-test-docs test-docs
build-test-docs: $(addprefix $(BUILD)/,ferry-perf ferry-net-perf ferry-info)

test-docs: build-test-docs
	CC='$(CC)' tests/docs/run $(BUILD)
