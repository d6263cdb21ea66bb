LINT_SOURCES := $(shell find include src kernels plugin tests examples -regex '.*\.\(c\|cc\|h\|cu\|cuh\)' 2>/dev/null)
TIDY_TARGETS = $(addprefix tidy-,$(filter %.c,$(LINT_SOURCES)))

.PHONY: lint format check-format check-dependencies
lint: check-format check-dependencies $(TIDY_TARGETS)

format:
	clang-format-22 -i $(LINT_SOURCES)

check-format:
	@clang-format-22 --dry-run --Werror $(LINT_SOURCES)

check-dependencies: $(call objects,$(filter %.c,$(LIBRARY_SOURCES)))
	@.ci/check-dependencies $^

$(TIDY_TARGETS): tidy-%: %
	@clang-tidy-22 --quiet $< -- $(CPPFLAGS) $(STANDARD) 2>&1 | { ! grep -v 'warnings\? generated'; }
