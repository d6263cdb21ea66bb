/* ferrySelectExperts: validates a router, and builds its launch. */
#include "router.h"

#include <math.h>

#include "kernels/common/row_conversion.h"
#include "plan/router_grid.h"

static ferryResult_t parse_router_shape(struct router_params *params, const ferryRouter_t *router) {
    TRY(CHECK_STRUCT("router", router));
    TRY(check_range("router.tokens", router->tokens, 0, FERRY_MAX_TOKENS));
    TRY(check_range("router.hidden", router->hidden, 0, FERRY_MAX_ROW_BYTES / 2));
    REQUIRE(router->hidden % 8 == 0, "router.hidden is %d; it must be a multiple of 8",
            router->hidden);
    TRY(check_range("router.experts", router->experts, 1, FERRY_MAX_EXPERTS));
    *params = (struct router_params){
        .token_count = router->tokens, .hidden = router->hidden, .expert_count = router->experts};
    return ferrySuccess;
}

static ferryResult_t parse_selection(struct router_params *params, const ferryRouter_t *router) {
    TRY(check_range("router.scoring", router->scoring, ferrySoftmax, ferrySqrtSoftplus));
    TRY(check_range("router.groupScore", router->groupScore, ferryGroupTop2Sum, ferryGroupMax));
    TRY(check_range("router.groups", router->groups, 0, router->experts));
    params->group_count = max_u32(router->groups, 1);
    REQUIRE(router->experts % params->group_count == 0,
            "router.experts is %d; it must be a multiple of router.groups, %d", router->experts,
            router->groups);
    TRY(check_range("router.topkGroups", router->topkGroups, 0, params->group_count));
    params->topk_group_count = router->topkGroups ? router->topkGroups : (int)params->group_count;
    params->group_size = router->experts / params->group_count;
    params->group_reciprocal = compute_reciprocal(params->group_count);
    TRY(check_range("router.topk", router->topk, 1, FERRY_MAX_TOPK));
    uint32_t candidate_count = params->topk_group_count * params->group_size;
    REQUIRE((uint32_t)router->topk <= candidate_count,
            "router.topk is %d, but only %u of the %d experts can be selected", router->topk,
            candidate_count, router->experts);
    REQUIRE(isfinite(router->scale), "router.scale is %g; it must be finite", router->scale);
    params->topk = router->topk;
    params->scoring = router->scoring;
    params->group_score = router->groupScore;
    params->renormalizes = router->renormalize;
    params->scale = router->scale == 0 ? 1 : router->scale;
    return ferrySuccess;
}

static ferryResult_t parse_router_arrays(struct request *request, const struct group *group,
                                         const ferryRouter_t *router) {
    struct router_params *params = &request->router.params;
    TRY(check_range("router.indexType", router->indexType, ferryInt64, ferryInt32));
    TRY(check_range("router.dataType", router->dataType, ferryBfloat16,
                    router->hidden ? ferryFloat16 : ferryFloat32));
    REQUIRE(router->hidden || !router->weight, "router.weight is set, but router.hidden is 0");
    params->input = router->input;
    params->weight = router->weight;
    params->data_type = router->dataType;
    params->bias = (struct typed_array){router->bias,
                                        router->biasInDataType ? router->dataType : ferryFloat32};
    params->selection_bias = (struct typed_array){
        router->selectionBias, router->selectionBiasInDataType ? router->dataType : ferryFloat32};
    params->valid_token_count = router->validTokens;
    params->given_indices = router->givenIndices;
    params->index_type = router->indexType;
    params->indices = router->indices;
    params->weights = router->weights;
    params->logits = router->logits;

    size_t workspace_bytes = compute_router_workspace_bytes(params);
    REQUIRE(router->workspaceBytes >= workspace_bytes,
            "router.workspaceBytes is %zu, but this shape needs %zu", router->workspaceBytes,
            workspace_bytes);
    size_t token_count = router->tokens, expert_count = router->experts;
    size_t entry_count = token_count * router->topk,
           index_bytes = get_index_bytes(router->indexType);
    size_t value_bytes = get_element_bytes(router->dataType);
    size_t bias_bytes = get_element_bytes(params->bias.data_type);
    size_t selection_bias_bytes = get_element_bytes(params->selection_bias.data_type);
    size_t input_row_bytes = (router->hidden ? router->hidden : router->experts) * value_bytes;
    return parse_arrays(
        request, group,
        (struct array_argument[]){
            {"router.input", router->input, token_count * input_row_bytes,
             router->hidden ? 16 : value_bytes, true},
            {"router.weight", router->weight, expert_count * router->hidden * value_bytes, 16,
             true},
            {"router.bias", router->bias, expert_count * bias_bytes, bias_bytes, false},
            {"router.selectionBias", router->selectionBias, expert_count * selection_bias_bytes,
             selection_bias_bytes, false},
            {"router.validTokens", router->validTokens, sizeof(int32_t), sizeof(int32_t), false},
            {"router.givenIndices", router->givenIndices, entry_count * index_bytes, index_bytes,
             false},
            {"router.indices", router->indices, entry_count * index_bytes, index_bytes, true},
            {"router.weights", router->weights, entry_count * sizeof(float), sizeof(float), true},
            {"router.logits", router->logits, token_count * expert_count * sizeof(float),
             sizeof(float), false},
            {"router.workspace", router->workspace, workspace_bytes, 16, true},
            {},
        });
}

ferryResult_t add_router_launch(struct request *request, const struct group *group,
                                const struct device *device, const ferryRouter_t *router) {
    TRY(parse_router_shape(&request->router.params, router));
    TRY(parse_selection(&request->router.params, router));
    TRY(parse_router_arrays(request, group, router));
    TRY(check_range("router.sms", router->sms, 0, INT32_MAX));
    return plan_router_launch(&request->router, device,
                              router->sms ? router->sms : device->sm_count, router->workspace);
}

ferryResult_t ferryRouterGetWorkspaceBytes(const ferryRouter_t *router, size_t *bytes) {
    struct router_params params;
    TRY(parse_router_shape(&params, router));
    TRY(check_not_null("bytes", bytes));
    *bytes = compute_router_workspace_bytes(&params);
    return ferrySuccess;
}

ferryResult_t ferrySelectExperts(ferryBackend_t kind, const ferryRouter_t *router,
                                 ferryStream_t stream) {
    TRY(check_range("backend", kind, ferryBackendAuto, ferryBackendHost));
    const struct backend *backend;
    TRY(select_backend(&kind, &backend));
    struct device device = {};
    TRY(backend->query_current_device(&device));
    struct request request;
    init_request(&request, stream);
    TRY(add_router_launch(&request, nullptr, &device, router));
    return request.router.block_count ? backend->submit_router(&device, &request) : ferrySuccess;
}
