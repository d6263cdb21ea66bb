/* See router_reference.h. */
#include "router_reference.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

struct ranked_item {
    double key;
    int index;
};

static int compare_items(const void *left, const void *right) {
    const struct ranked_item *a = left, *b = right;
    return a->key != b->key ? (a->key < b->key) - (a->key > b->key) : a->index - b->index;
}

static void sort_items(struct ranked_item *items, int count) {
    qsort(items, count, sizeof *items, compare_items);
}

/* Considers the sorted items at `position` and after it. */
static void update_margin(struct reference_selection *selection, const struct ranked_item *items,
                          int count, int position) {
    int next = position + 1;
    while (next < count && items[next].key == items[position].key) next++;
    if (next == count) return;
    double margin =
        (items[position].key - items[next].key) / fmax(fabs(items[position].key), 1e-30);
    selection->min_margin = fmin(selection->min_margin, margin);
}

static void compute_scores(const ferryRouter_t *router, const float *logits, double *scores) {
    double max_logit = -INFINITY, sum = 0;
    for (int i = 0; i < router->experts; i++) max_logit = fmax(max_logit, logits[i]);
    for (int i = 0; i < router->experts; i++) sum += exp(logits[i] - max_logit);
    for (int i = 0; i < router->experts; i++) {
        double logit = logits[i];
        scores[i] = router->scoring == ferrySoftmax ? exp(logit - max_logit) / sum
                    : router->scoring == ferrySigmoid
                        ? 1 / (1 + exp(-logit))
                        : sqrt(logit > 40 ? logit : log1p(exp(logit)));
    }
}

/* Moves the experts of the selected groups to the front, and returns their number. */
static int keep_best_groups(const ferryRouter_t *router, struct ranked_item *experts,
                            struct reference_selection *selection) {
    size_t size = router->experts / router->groups;
    struct ranked_item groups[FERRY_MAX_EXPERTS];
    for (int group = 0; group < router->groups; group++) {
        struct ranked_item *members = experts + group * size;
        sort_items(members, (int)size);
        bool adds_second = router->groupScore == ferryGroupTop2Sum && size > 1;
        groups[group] =
            (struct ranked_item){members[0].key + (adds_second ? members[1].key : 0), group};
    }
    sort_items(groups, router->groups);
    update_margin(selection, groups, router->groups, router->topkGroups - 1);
    int kept_count = 0;
    for (int i = 0; i < router->experts; i++)
        for (int position = 0; position < router->topkGroups; position++)
            if (groups[position].index == i * router->groups / router->experts)
                experts[kept_count++] = experts[i];
    return kept_count;
}

struct reference_selection reference_select(const ferryRouter_t *router, const float *logits,
                                            const float *selection_bias, double *scores) {
    struct reference_selection selection = {.min_margin = INFINITY};
    compute_scores(router, logits, scores);
    bool limits_groups = router->topkGroups > 0 && router->topkGroups < MAX(router->groups, 1);
    struct ranked_item experts[FERRY_MAX_EXPERTS];
    for (int i = 0; i < router->experts; i++)
        experts[i] = (struct ranked_item){selection_bias  ? scores[i] + selection_bias[i]
                                          : limits_groups ? scores[i]
                                                          : logits[i],
                                          i};
    int count = limits_groups ? keep_best_groups(router, experts, &selection) : router->experts;
    sort_items(experts, count);
    for (int k = 0; k < router->topk; k++) {
        selection.indices[k] = experts[k].index;
        if (selection_bias || limits_groups) update_margin(&selection, experts, count, k);
    }
    return selection;
}

void reference_compute_weights(const ferryRouter_t *router, const double *scores,
                               const int64_t *indices, double *weights) {
    double sum = 1e-20;
    for (int k = 0; k < router->topk; k++)
        sum += weights[k] =
            indices[k] >= 0 && indices[k] < router->experts ? scores[indices[k]] : 0;
    for (int k = 0; k < router->topk; k++)
        weights[k] *= (router->scale ? router->scale : 1) / (router->renormalize ? sum : 1);
}
