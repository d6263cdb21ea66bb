# The GPU backend. The CUDA runtime is linked statically and finds the driver at run time.

KERNEL_SOURCES := $(wildcard kernels/*/*.cu)

ifeq ($(CUDA),1)
NVCC := $(CUDA_HOME)/bin/nvcc
# Machine code for each; PTX for the last, which newer GPUs compile when they load it.
ARCHS ?= $(filter 80 90 100,$(subst sm_,,$(shell $(NVCC) --list-gpu-code)))
GENCODE := $(foreach arch,$(ARCHS),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
    -gencode=arch=compute_$(lastword $(ARCHS)),code=compute_$(lastword $(ARCHS))
override NVCCFLAGS += -std=c++20 -O3 --threads 0 -lineinfo --fmad=false -Xfatbin -compress-all $(GENCODE) \
    $(if $(WERROR),-Werror all-warnings) \
    -Xcompiler -fPIC,-fno-exceptions,-fno-threadsafe-statics,-Wall,-Wextra

override CPPFLAGS += -isystem $(CUDA_HOME)/include
override LDLIBS += -L$(CUDA_HOME)/lib64 -lcudart_static -lrt
LIBRARY_SOURCES += $(wildcard src/backend/cuda/*.c) src/bootstrap/nccl.c $(KERNEL_SOURCES)
BUILD_PACKAGES += g++

$(BUILD)/obj/%.o: %.cu $(BUILD)/flags
	@mkdir -p $(@D)
	$(call quiet,NVCC) $(NVCC) $(CPPFLAGS) $(NVCCFLAGS) -MMD -MP -c -o $@ $<
else ifeq ($(MAKELEVEL),0)
$(info Building without the CUDA toolkit: CPU backend only.)
endif
