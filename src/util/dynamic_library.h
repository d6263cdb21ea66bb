/* Binds a table of functions from a library that is loaded at run time. */
#pragma once

struct symbol_binding {
    const char *name; /* nullptr ends a table */
    void **address;   /* of the function pointer to set */
};

/* For a struct whose members have the names of the library's functions. */
#define BIND_MEMBER(functions, name) {#name, (void **)&(functions).name}

/* Has the signature of dlsym. */
typedef void *symbol_resolver(void *library, const char *name);

/* Sets every address, to nullptr if its symbol is missing. Returns the first missing name, or
 * nullptr. */
static inline const char *bind_symbols(symbol_resolver *resolve, void *library,
                                       const struct symbol_binding *bindings) {
    const char *missing_name = nullptr;
    for (; bindings->name; bindings++) {
        *bindings->address = resolve(library, bindings->name);
        if (!*bindings->address && !missing_name) missing_name = bindings->name;
    }
    return missing_name;
}
