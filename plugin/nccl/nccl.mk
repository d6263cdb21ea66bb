# NCCL's plugin interfaces.

LIBRARY_SOURCES += $(wildcard plugin/nccl/*.c)
PROGRAMS += $(BUILD)/ferry-reload.so

# See plugin/nccl/reload.c.
$(BUILD)/ferry-reload.so: | $(LIBRARY)
	$(call quiet,LINK) $(CC) -shared -nostdlib -Wl,-soname,libnccl-net.so,--no-as-needed -o $@ $(LINK_FERRY)
