/* See topology_file.h. Expat is loaded at run time, so that only the users of a topology file need
 * it; its declarations are therefore repeated here. */
#include "topology_file.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dynamic_library.h"
#include "log.h"

typedef void start_handler(void *user_data, const char *name, const char **attributes);
typedef void end_handler(void *user_data, const char *name);

struct expat {
    void *(*XML_ParserCreate)(const char *encoding);
    void (*XML_ParserFree)(void *parser);
    void (*XML_SetUserData)(void *parser, void *user_data);
    void (*XML_SetElementHandler)(void *parser, start_handler *start, end_handler *end);
    int (*XML_Parse)(void *parser, const char *text, int bytes, int is_final); /* 0 on failure */
    int (*XML_GetErrorCode)(void *parser);
    const char *(*XML_ErrorString)(int code);
    unsigned long (*XML_GetCurrentLineNumber)(void *parser);
};

struct parse_state {
    struct topology_file *file;
    struct pci_location location; /* of the innermost open <cpu> or <pci> element */
    int cpu_count, pci_depth;
    const char *error; /* the first */
};

static const char *find_attribute(const char **attributes, const char *name) {
    for (; *attributes; attributes += 2)
        if (!strcmp(*attributes, name)) return attributes[1];
    return nullptr;
}

static void begin_cpu(struct parse_state *state, const char *numa_id) {
    if (state->pci_depth) state->error = "a <cpu> element is inside a <pci> element";
    state->location.numa_node = numa_id ? (int)strtol(numa_id, nullptr, 0) : UNKNOWN_NUMA_NODE;
    snprintf(state->location.path, sizeof state->location.path, "/pci0000:%02x",
             state->cpu_count++);
}

/* The file omits root ports, so each top-level device gets its own. */
static void begin_pci(struct parse_state *state, const char *bus_id) {
    struct pci_location *location = &state->location;
    size_t length = strlen(location->path), capacity = sizeof location->path - length;
    if (!bus_id || !*bus_id || strlen(bus_id) >= sizeof location->bus_id || strchr(bus_id, '/'))
        state->error = "a <pci> element has no valid busid";
    else if (!length)
        state->error = "a <pci> element is outside any <cpu> element";
    else if (state->file->device_count == MAX_TOPOLOGY_FILE_DEVICES ||
             capacity <= 2 * sizeof location->bus_id)
        state->error = "its <pci> elements are too many, or too deeply nested";
    if (state->error) return;
    if (!state->pci_depth++)
        length += sprintf(location->path + length, "/port%d", state->file->device_count);
    snprintf(location->path + length, sizeof location->path - length, "/%s", bus_id);
    snprintf(location->bus_id, sizeof location->bus_id, "%s", bus_id);
    state->file->devices[state->file->device_count++] = *location;
}

static void handle_start_tag(void *user_data, const char *name, const char **attributes) {
    struct parse_state *state = user_data;
    if (state->error) return;
    if (!strcmp(name, "cpu")) begin_cpu(state, find_attribute(attributes, "numaid"));
    if (!strcmp(name, "pci")) begin_pci(state, find_attribute(attributes, "busid"));
}

static void handle_end_tag(void *user_data, const char *name) {
    struct parse_state *state = user_data;
    char *path = state->location.path;
    if (state->error) return;
    if (!strcmp(name, "cpu")) *path = '\0';
    if (strcmp(name, "pci") != 0) return;
    for (int component_count = --state->pci_depth ? 1 : 2; component_count--;)
        *strrchr(path, '/') = '\0';
}

static void parse_stream(const struct expat *expat, void *parser, const char *path, FILE *stream,
                         struct topology_file *file) {
    struct parse_state state = {.file = file};
    expat->XML_SetUserData(parser, &state);
    expat->XML_SetElementHandler(parser, handle_start_tag, handle_end_tag);
    char line[1024];
    for (bool is_final = false; !is_final && !state.error;) {
        is_final = !fgets(line, sizeof line, stream);
        if (!expat->XML_Parse(parser, line, is_final ? 0 : (int)strlen(line), is_final))
            state.error = expat->XML_ErrorString(expat->XML_GetErrorCode(parser));
    }
    if (!state.error) return;
    file->device_count = 0;
    log_warn("ignoring the topology file %s: near line %lu: %s", path,
             expat->XML_GetCurrentLineNumber(parser), state.error);
}

void read_topology_file(const char *path, struct topology_file *file) {
    file->device_count = 0;
    FILE *stream = fopen(path, "re");
    if (!stream) {
        log_warn("ignoring the topology file %s: %s", path, strerror(errno));
        return;
    }
    struct expat expat;
    const struct symbol_binding bindings[] = {
        BIND_MEMBER(expat, XML_ParserCreate),
        BIND_MEMBER(expat, XML_ParserFree),
        BIND_MEMBER(expat, XML_SetUserData),
        BIND_MEMBER(expat, XML_SetElementHandler),
        BIND_MEMBER(expat, XML_Parse),
        BIND_MEMBER(expat, XML_GetErrorCode),
        BIND_MEMBER(expat, XML_ErrorString),
        BIND_MEMBER(expat, XML_GetCurrentLineNumber),
        {},
    };
    void *library = dlopen("libexpat.so.1", RTLD_NOW);
    void *parser = library && !bind_symbols(dlsym, library, bindings)
                       ? expat.XML_ParserCreate(nullptr)
                       : nullptr;
    if (parser) {
        parse_stream(&expat, parser, path, stream, file);
        expat.XML_ParserFree(parser);
    } else {
        log_warn("ignoring the topology file %s: cannot load libexpat.so.1; install libexpat1",
                 path);
    }
    if (library) dlclose(library);
    fclose(stream);
}

void apply_topology_file(const struct topology_file *file, struct pci_location *location) {
    const struct pci_location *ancestor = nullptr;
    const char *suffix = location->path; /* the part of the path below `ancestor` */
    for (int i = 0; i < file->device_count; i++) {
        const char *match = strcasestr(suffix, file->devices[i].bus_id);
        if (match) ancestor = &file->devices[i], suffix = match + strlen(ancestor->bus_id);
    }
    if (!ancestor) return;
    struct pci_location moved = *location;
    moved.numa_node = ancestor->numa_node;
    if (snprintf(moved.path, sizeof moved.path, "%s%s", ancestor->path, suffix) <
        (int)sizeof moved.path)
        *location = moved;
}
