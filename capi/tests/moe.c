// Expert blocks whose results are small integers, and calls that must be refused.

#include <math.h>

#include "check.h"

enum { E = 3, H = 2, I = 2 };

static LowbitDevice *device;

// int8 weights that all have this value.
static LowbitWeights *filled(size_t n, size_t k, int value) {
    uint8_t codes[16];
    const float scales[4] = {1, 1, 1, 1};
    memset(codes, 128 + value, sizeof codes);
    LowbitIntWeights source = {.n = n, .k = k, .bits = 8, .codes = codes, .scales = scales};
    LowbitWeights *weights;
    OK(lowbit_weights_int(&source, &weights));
    return weights;
}

static LowbitWeights *plain(size_t n, const float *values) {
    LowbitWeights *weights;
    OK(lowbit_weights_plain(n, H, values, LOWBIT_DTYPE_F32, NULL, &weights));
    return weights;
}

// The block outlives its weights.
static LowbitMoe *block_from(LowbitMoeWeights *weights) {
    LowbitMoe *block;
    OK(lowbit_moe_new(device, weights, &block));
    lowbit_moe_weights_free(weights);
    return block;
}

static LowbitMoe *block_of(const LowbitMoeParts *parts) {
    LowbitMoeWeights *weights;
    OK(lowbit_moe_weights_new(parts, &weights));
    return block_from(weights);
}

// One token of ones, with the router.
static uint16_t x[H] = {0x3f80, 0x3f80};
static float y[H];
static const LowbitMoeLaunch whole = {
    .size = sizeof whole, .m = 1, .x = {x, H, LOWBIT_DTYPE_BF16}, .y = {y, H, LOWBIT_DTYPE_F32}};

static LowbitMoeLaunch routed(const void *ids, uint32_t dtype) {
    static const float weights[2] = {1, 0.5f};
    LowbitMoeLaunch launch = whole;
    launch.ids = ids;
    launch.id_dtype = dtype;
    launch.weights = weights;
    launch.top_k = 2;
    return launch;
}

static float run(const LowbitMoe *block, LowbitMoeLaunch launch) {
    OK(lowbit_moe_launch(block, &launch));
    CHECK(y[0] == y[1]);
    return y[0];
}

static float run_once(LowbitMoe *block, LowbitMoeLaunch launch) {
    float result = run(block, launch);
    lowbit_moe_free(block);
    return result;
}

static void check_ids(const LowbitMoe *block) {
    const int32_t narrow[2] = {0, 2}, bad[2] = {E, 1};
    const uint32_t padded[2] = {UINT32_MAX, 1};
    const int64_t wide[2] = {1, 1};
    const uint32_t *status;
    bool fault;
    OK(lowbit_moe_routing_status(block, &status));
    CHECK(run(block, routed(narrow, LOWBIT_DTYPE_I32)) == 8 + 12);
    CHECK(run(block, routed(padded, LOWBIT_DTYPE_U32)) == 8);
    CHECK(run(block, routed(wide, LOWBIT_DTYPE_I64)) == 16 + 8);
    CHECK(*status == 0);
    CHECK(run(block, routed(bad, LOWBIT_DTYPE_I32)) == 8 && *status == 1);
    OK(lowbit_moe_take_routing_fault(block, &fault));
    CHECK(fault && *status == 0);

    LowbitMoeLaunch launch = routed(narrow, LOWBIT_DTYPE_F32);
    REFUSED(lowbit_moe_launch(block, &launch), "`id_dtype` is 3");
    launch = routed(NULL, LOWBIT_DTYPE_I32);
    REFUSED(lowbit_moe_launch(block, &launch), "expert ids is null");
    launch.m = 0;
    OK(lowbit_moe_launch(block, &launch));
}

static void check_settings(LowbitMoe *block) {
    LowbitMoeOptions options = {.size = sizeof options, .beta = 2};
    LowbitMoe *with_c;
    OK(lowbit_moe_with_options(block, &options, &with_c));
    REFUSED(lowbit_moe_launch(with_c, &whole), "needs c");
    LowbitMoeLaunch in_place = whole;
    in_place.c = in_place.y;
    y[0] = y[1] = 5;
    CHECK(run_once(with_c, in_place) == 20 + 10);
    options.beta = NAN;
    REFUSED(lowbit_moe_with_options(block, &options, &with_c), "beta");

    // Doubling x doubles both gate and up.
    const float weight[H] = {1, 1};
    REFUSED(lowbit_moe_rms_norm(block, weight, 1, 0, true), "has 1 elements");
    OK(lowbit_moe_rms_norm(block, weight, H, 0, true));
    CHECK(run(block, whole) == 4 * 20);
}

static void check_sizes(const LowbitMoe *block) {
    LowbitMoeSizes sizes = {0};
    REFUSED(lowbit_moe_sizes(block, &sizes), "`out->size` is 0");
    sizes.size = sizeof sizes;
    OK(lowbit_moe_sizes(block, &sizes));
    CHECK(sizes.size == sizeof sizes && sizes.experts == E && sizes.hidden == H && sizes.top_k == 2);
    size_t bytes = 1;
    char text[8];
    OK(lowbit_moe_prepare(block, 4, 2));
    OK(lowbit_moe_workspace_bytes(block, 4, 2, &bytes));
    OK(lowbit_moe_describe(block, 4, 2, text, sizeof text));
    CHECK(bytes == 0 && !strcmp(text, "cpu"));
    REFUSED(lowbit_moe_prepare(block, 4, 0), "top_k");

    // As a program with a newer header would call.
    struct { LowbitMoeLaunch known; size_t newer; } grown = {whole, 0};
    grown.known.size = sizeof grown;
    OK(lowbit_moe_launch(block, &grown.known));
    grown.newer = 1;
    CHECK(lowbit_moe_launch(block, &grown.known) == LOWBIT_STATUS_UNSUPPORTED);
    grown.known.size = sizeof whole - 8;
    REFUSED(lowbit_moe_launch(block, &grown.known), "`operands->size`");
}

static void check_slices(const LowbitMoeParts *parts, float expected) {
    LowbitMoeWeights *weights, *slices[4];
    OK(lowbit_moe_weights_new(parts, &weights));
    OK(lowbit_moe_weights_slice_experts(weights, 0, 2, &slices[0]));
    OK(lowbit_moe_weights_slice_experts(weights, 2, E, &slices[1]));
    OK(lowbit_moe_weights_slice_width(weights, 0, 1, &slices[2]));
    OK(lowbit_moe_weights_slice_width(weights, 1, I, &slices[3]));
    REFUSED(lowbit_moe_weights_slice_experts(weights, 2, 4, &slices[0]), "2..4");
    REFUSED(lowbit_moe_weights_slice_width(weights, 1, 1, &slices[0]), "1..1");
    lowbit_moe_weights_free(weights);
    LowbitMoeWeightsSizes sizes = {.size = sizeof sizes};
    OK(lowbit_moe_weights_sizes(slices[3], &sizes));
    CHECK(sizes.experts == E && sizes.hidden == H && sizes.width == 1);
    for (int at = 0; at < 4; at += 2) {
        float first = run_once(block_from(slices[at]), whole);
        CHECK(0 < first && first < expected && first + run_once(block_from(slices[at + 1]), whole) == expected);
    }
}

// Expects a refusal of `parts` with one field changed.
#define REFUSED_WITH(field, value, words)                            \
    do {                                                             \
        LowbitMoeParts changed = parts;                              \
        LowbitMoeWeights *none = NULL;                               \
        changed.field = value;                                       \
        REFUSED(lowbit_moe_weights_new(&changed, &none), words);     \
        CHECK(none == NULL);                                         \
    } while (0)

int main(void) {
    OK(lowbit_device_cpu(&device));
    // Gate and up are 2, so with ReLU expert e gives 8 (e + 1). The router takes the last two, at a half each.
    const LowbitWeights *ones = filled(I, H, 1), *same[E] = {ones, ones, ones}, *holed[E] = {ones, NULL, ones};
    const LowbitWeights *downs[E] = {filled(H, I, 1), filled(H, I, 2), filled(H, I, 3)};
    const float logits[E * H] = {-1, -1, 0, 0, 0, 0}, zeros[H] = {0, 0}, correction[E] = {9, 0, -9};
    LowbitRouter router = {.size = sizeof router, .weights = plain(E, logits), .top_k = 2,
                           .scoring = LOWBIT_SCORING_SOFTMAX, .scale = 1, .normalize = true};
    LowbitMoeParts parts = {.size = sizeof parts, .experts = E, .gates = same, .ups = same, .downs = downs,
                            .activation = LOWBIT_ACTIVATION_RELU};

    LowbitMoe *block = block_of(&parts);
    check_ids(block);
    REFUSED(lowbit_moe_launch(block, &whole), "no router");
    lowbit_moe_free(block);

    parts.router = &router;
    block = block_of(&parts);
    CHECK(run(block, whole) == 8 + 12);
    check_ids(block);
    check_sizes(block);
    check_settings(block);
    lowbit_moe_free(block);

    REFUSED_WITH(size, 0, "`parts->size` is 0");
    REFUSED_WITH(experts, 0, "0 experts");
    REFUSED_WITH(experts, 2, "the router has the shape [3, 2]");
    REFUSED_WITH(ups, holed, "`ups[1]` is null");
    REFUSED_WITH(downs, NULL, "`downs` is null");
    REFUSED_WITH(shared_up, ones, "`shared_gate` is null");
    REFUSED_WITH(gating, 9, "LOWBIT_GATING");
    REFUSED_WITH(gating, LOWBIT_GATING_CLAMPED, "takes no activation");
    REFUSED_WITH(limit, 7, "only the clamped");
    LowbitRouter spoilt = router;
    spoilt.scoring = 0;
    REFUSED_WITH(router, &spoilt, "LOWBIT_SCORING");
    spoilt = router;
    spoilt.weights = filled(E, H, 1);
    REFUSED_WITH(router, &spoilt, "`router->weights` is int8");

    parts.shared_gate = parts.shared_up = ones;
    parts.shared_down = downs[0];
    CHECK(run_once(block_of(&parts), whole) == 20 + 8);
    parts.shared_weighting = plain(1, zeros);
    check_slices(&parts, 20 + 4);

    // The correction rules out the last expert, and the one that is chosen weighs 0.5 times the scale.
    const float tied[E * H] = {0};
    router = (LowbitRouter){.size = sizeof router, .weights = plain(E, tied), .top_k = 1,
                            .scoring = LOWBIT_SCORING_SIGMOID, .scale = 4, .correction = correction};
    CHECK(run_once(block_of(&parts), whole) == 16 + 4);

    // Gate and up are cut to 1, and the sigmoid is 1, so down's input is halved.
    parts.activation = LOWBIT_ACTIVATION_DEFAULT;
    parts.gating = LOWBIT_GATING_CLAMPED;
    parts.limit = 1;
    parts.alpha = 64;
    CHECK(run_once(block_of(&parts), whole) == 10);

    // The slice outlives the handle that opened the model.
    const char *model = "../formats/testdata/moe/qwen3-ct-w4a16";
    LowbitMoeWeights *stored, *slice;
    CHECK(lowbit_moe_weights_load(model, "model.layers.9.mlp", &stored) == LOWBIT_STATUS_CHECKPOINT);
    OK(lowbit_moe_weights_load(model, "model.layers.0.mlp", &stored));
    OK(lowbit_moe_weights_slice_experts(stored, 1, 3, &slice));
    lowbit_moe_weights_free(stored);
    lowbit_moe_free(block_from(slice));
    lowbit_device_free(device);
    return 0;
}
