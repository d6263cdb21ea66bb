# make install, with PREFIX and DESTDIR. What is installed can be moved as a whole.

PREFIX ?= /usr/local
VERSION = $(shell awk '$$2 == "FERRY_VERSION" { print int($$3 / 10000) "." int($$3 / 100) % 100 "." $$3 % 100 }' include/ferry.h)

INSTALL_FILES := include/ferry.h lib/$(notdir $(LIBRARY)) lib/ferry-reload.so \
    bin/ferry-perf bin/ferry-info bin/ferry-net-perf \
    lib/pkgconfig/ferry.pc lib/cmake/Ferry/FerryConfig.cmake lib/cmake/Ferry/FerryConfigVersion.cmake

$(BUILD)/ferry.h: include/ferry.h
	$(call quiet,COPY) cp $< $@

$(addprefix $(BUILD)/,$(notdir $(basename $(wildcard src/packaging/*.in)))): $(BUILD)/%: src/packaging/%.in include/ferry.h
	$(call quiet,GEN) sed 's/@VERSION@/$(VERSION)/' $< >$@

REFRESH_LOADER = [ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || ldconfig

.PHONY: install uninstall build-test-install test-install
install: $(addprefix $(BUILD)/,$(notdir $(INSTALL_FILES)))
	@for file in $(INSTALL_FILES); do \
	    case $$file in bin/* | *.so) mode=755 ;; *) mode=644 ;; esac; \
	    install -v -D -m $$mode "$(BUILD)/$${file##*/}" "$(DESTDIR)$(PREFIX)/$$file" || exit; \
	done
	@$(REFRESH_LOADER)

uninstall:
	@for file in $(INSTALL_FILES); do rm -vf "$(DESTDIR)$(PREFIX)/$$file" || exit; done
	@[ ! -d "$(DESTDIR)$(PREFIX)/lib/cmake/Ferry" ] || rmdir "$(DESTDIR)$(PREFIX)/lib/cmake/Ferry"
	@$(REFRESH_LOADER)

ifeq ($(SANITIZE),)
SUITES += test-install
TEST_PACKAGES += cmake pkgconf
endif

build-test-install:

test-install:
	MAKE='$(MAKE)' CC='$(CC)' tests/install/run $(if $(filter %/example-round-trip,$(PROGRAMS)),$(CUDA_HOME))
