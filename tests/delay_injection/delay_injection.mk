# A second library, for tests only, with seeded delays and reduced send queue capacity.

HOSTILE_SEED ?= 1
DELAY_DIRECTORY := $(BUILD)/delay-$(HOSTILE_SEED)
DELAY_LIBRARY := $(DELAY_DIRECTORY)/$(notdir $(LIBRARY))
# Without a GPU, `make test` does not build the kernels with delays.
DELAY_KERNELS ?= $(if $(wildcard /dev/nvidiactl),$(CUDA),0)
DELAY_SOURCES = src/backend/host/run.c src/proxy/send_queues.c \
    $(if $(filter 1,$(DELAY_KERNELS)),$(filter kernels/%,$(LIBRARY_SOURCES)))
DELAY_FLAGS = -DDELAY_SEED=$(HOSTILE_SEED)u -MMD -MP \
    -include tests/delay_injection/$(if $(filter src/proxy/%,$<),queues,delays).h

$(BUILD)/obj/delay-$(HOSTILE_SEED)/%.o: %.c $(BUILD)/flags
	@mkdir -p $(@D)
	$(call quiet,CC) $(CC) $(CPPFLAGS) $(CFLAGS) $(DELAY_FLAGS) -c -o $@ $<

$(BUILD)/obj/delay-$(HOSTILE_SEED)/%.o: %.cu $(BUILD)/flags
	@mkdir -p $(@D)
	$(call quiet,NVCC) $(NVCC) $(CPPFLAGS) $(NVCCFLAGS) $(DELAY_FLAGS) -c -o $@ $<

.SECONDEXPANSION:
$(DELAY_LIBRARY): $$(call objects,$$(addprefix delay-$(HOSTILE_SEED)/,$$(DELAY_SOURCES)) \
    $$(filter-out $$(DELAY_SOURCES),$$(LIBRARY_SOURCES)))
	@mkdir -p $(@D)
	$(call quiet,LINK) $(CC) $(SHARED) -o $@ $^ $(LDLIBS)

# The suite loads the library from its own directory.
$(DELAY_DIRECTORY)/test-moe: $(BUILD)/test-moe $(DELAY_LIBRARY)
	$(call quiet,COPY) cp $< $@

SUITES += test-hostile
SOAK_ROUNDS ?= 1000000
SOAK_ROUNDS_INTERNODE ?= 10000
SOAK_KILLS ?= 100

.PHONY: build-test-hostile test-hostile soak soak-kills
build-test-hostile: $(DELAY_DIRECTORY)/test-moe

test-hostile: build-test-hostile
ifeq ($(filter thread,$(SANITIZE)),)
	$(DELAY_DIRECTORY)/test-moe -j1 --filter '@(host|cuda|vector)/@(soak*|sequences*|router)'
else
	@echo "SKIPPED: delay injection under ThreadSanitizer"
endif

soak: TEST_BACKEND = $(if $(filter 1,$(DELAY_KERNELS)),cuda,host)
soak: build-test-hostile
	FERRY_TEST_ROUNDS=$(SOAK_ROUNDS) $(DELAY_DIRECTORY)/test-moe -j1 --filter $(TEST_BACKEND)/soak
	FERRY_TEST_ROUNDS=$(SOAK_ROUNDS_INTERNODE) $(DELAY_DIRECTORY)/test-moe -j1 --filter $(TEST_BACKEND)/soak_internode

# SOAK_KILLS process kills intranode, and as many internode.
soak-kills: $(BUILD)/test-moe
	FERRY_TEST_KILLS=$(SOAK_KILLS) $(BUILD)/test-moe -j1 --filter 'shm/kills*'
