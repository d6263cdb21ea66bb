# A second library, for tests only, whose CPU backend runs the kernels (tests/simt/simt.h).

SUITES += $(if $(SANITIZE),,test-simt)
.PHONY: build-test-simt test-simt

ifeq ($(CUDA)$(SANITIZE),1)
SIMT_LIBRARY := $(BUILD)/simt/$(notdir $(LIBRARY))
SIMT_OBJECTS := $(patsubst %,$(BUILD)/obj/simt/%.o,$(KERNEL_SOURCES) tests/simt/run.cc tests/simt/tensor_core.cc)

# Fibers change stacks with longjmp, which a fortified build forbids.
$(BUILD)/obj/simt/%.o: % $(BUILD)/flags
	@mkdir -p $(@D)
	$(call quiet,CXX) $(CXX) -x c++ -std=c++20 -O1 -g -fPIC -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE \
	    -mtls-dialect=gnu2 $(WARNINGS) -Wno-unknown-pragmas -Wno-shadow -Itests/simt $(CPPFLAGS) \
	    -include simt.h -MMD -MP -c -o $@ $<

SIMT_LIBRARY_OBJECTS := $(SIMT_OBJECTS) $(call objects,$(filter-out src/backend/host/run.c src/backend/host/router.c kernels/%,$(LIBRARY_SOURCES)))

$(SIMT_LIBRARY): $(SIMT_LIBRARY_OBJECTS)
	@mkdir -p $(@D)
	$(call quiet,LINK) $(CXX) $(SHARED) -o $@ $^ $(LDLIBS)

SIMT_SUITES ?= @(links|low_latency|shapes|formats|split|compact_split|reductions|placements|quantized_combine|ready_rows|router|topologies|split_internode)
SIMT_TESTS := tests/simt/links.c $(addprefix tests/moe/,cases.c formats.c low_latency.c nodes.c placements.c quantized_combine.c ready_rows.c random.c reductions.c router.c fixture.c shapes.c split.c kernels.cu)

$(BUILD)/simt/test-simt: $(call objects,$(SIMT_TESTS)) $(HARNESS) $(SIMT_LIBRARY)
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $(filter %.o,$^) -L$(@D) $(LINK_FERRY) -lcriterion $(LDLIBS)

$(BUILD)/simt/test-elastic: $(call objects,$(ELASTIC_TESTS)) $(HARNESS) $(SIMT_LIBRARY_OBJECTS)
	@mkdir -p $(@D)
	$(call quiet,LINK) $(CXX) $(LDFLAGS) -o $@ $^ $(RECORD_LAUNCHES) -lcriterion $(LDLIBS)

build-test-simt: $(BUILD)/simt/test-simt $(BUILD)/simt/test-elastic

test-simt: build-test-simt
	FERRY_TIMEOUT_MS=120000 $(BUILD)/simt/test-simt -j1 --filter 'host/$(SIMT_SUITES)'
	FERRY_TIMEOUT_MS=120000 FERRY_MOVERS=vector $(BUILD)/simt/test-simt -j1 --filter 'host/@(links|formats)'
	FERRY_TIMEOUT_MS=120000 FERRY_TEST_ONLY=replay_applies $(BUILD)/simt/test-elastic -j1 --filter host/masks
	FERRY_TIMEOUT_MS=120000 FERRY_TEST_ONLY=first_workloads $(BUILD)/simt/test-elastic -j1 --filter shm/retries
else
build-test-simt:

test-simt:
	@echo "SKIPPED: running the kernels on the CPU needs the CUDA toolkit's headers, and no sanitizer"
endif
