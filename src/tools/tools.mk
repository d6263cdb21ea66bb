# Builds ferry-info.

PROGRAMS += $(BUILD)/ferry-info

$(BUILD)/ferry-info: $(TRANSPORT_OBJECTS) $(call objects,$(wildcard src/tools/*.c) $(RMA_COLLNET_SOURCES))
	$(call quiet,LINK) $(CC) $(LDFLAGS) -o $@ $^ $(LDLIBS)
