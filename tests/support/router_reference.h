/* One token's selection in FP64, written from ferry.h alone. */
#pragma once
#include "ferry.h"

struct reference_selection {
    int64_t indices[FERRY_MAX_TOPK];
    double min_margin; /* the smallest nonzero relative difference that decides them */
};

/* `scores` receives [experts] values. `selection_bias` may be null. */
struct reference_selection reference_select(const ferryRouter_t *router, const float *logits,
                                            const float *selection_bias, double *scores);

void reference_compute_weights(const ferryRouter_t *router, const double *scores,
                               const int64_t *indices, double *weights);
