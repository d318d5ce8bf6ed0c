// One open checkpoint gives its names, tensors and layers, which are then quantised, fused, sliced and saved.

#include "check.h"

#define ATTENTION "model.layers.0.self_attn."
enum { K = 48, Q = 64, KV = 32 };

static LowbitWeights *int4(const LowbitCheckpoint *model, const char *name) {
    LowbitWeights *plain, *quantized, *twice;
    OK(lowbit_checkpoint_linear(model, name, &plain));
    OK(lowbit_weights_quantized(plain, "int4", 16, &quantized));
    REFUSED(lowbit_weights_quantized(quantized, "int8", 0, &twice), "int4 already");
    lowbit_weights_free(plain);
    return quantized;
}

static bool is_listed(const LowbitCheckpoint *model, const char *wanted) {
    size_t count;
    const char *name;
    OK(lowbit_checkpoint_count(model, LOWBIT_LIST_LAYERS, &count));
    REFUSED(lowbit_checkpoint_name(model, LOWBIT_LIST_LAYERS, count, &name), "`index` is");
    for (size_t at = 0; at < count; at++) {
        OK(lowbit_checkpoint_name(model, LOWBIT_LIST_LAYERS, at, &name));
        if (strcmp(name, wanted) == 0) return true;
    }
    return false;
}

int main(void) {
    LowbitCheckpoint *model;
    size_t count;
    bool quantized = true;
    REFUSED(lowbit_checkpoint_open("no/such/model", &model), "no/such/model");
    OK(lowbit_checkpoint_open("../formats/testdata/tiny-llama", &model));
    CHECK(is_listed(model, ATTENTION "q_proj") && !is_listed(model, "model.norm"));
    REFUSED(lowbit_checkpoint_count(model, 3, &count), "LOWBIT_LIST");
    OK(lowbit_checkpoint_is_quantized(model, ATTENTION "q_proj", &quantized));
    CHECK(!quantized);

    LowbitStoredTensor norm = {.size = sizeof norm};
    OK(lowbit_checkpoint_tensor(model, "model.norm.weight", &norm));
    CHECK(norm.rank == 1 && norm.shape[0] == K && norm.dtype == LOWBIT_DTYPE_BF16 && norm.bytes == 2 * K);
    LowbitMoeWeights *block;
    REFUSED(lowbit_checkpoint_moe(model, "model.layers.0.mlp", &block), "dense MLP");

    LowbitWeights *q = int4(model, ATTENTION "q_proj"), *k = int4(model, ATTENTION "k_proj");
    lowbit_checkpoint_free(model);
    const LowbitWeights *parts[] = {q, k};
    LowbitWeights *fused, *rows, *part, *again;
    OK(lowbit_weights_fuse(2, parts, &fused));
    REFUSED(lowbit_weights_fuse(0, parts, &again), "no layers");
    LowbitWeightsSizes sizes = {.size = sizeof sizes};
    OK(lowbit_weights_sizes(fused, &sizes));
    CHECK(sizes.n == Q + KV && sizes.k == K && sizes.k_multiple == 16 && sizes.has_bias);
    OK(lowbit_weights_slice_n(fused, Q, Q + KV, &rows));
    OK(lowbit_weights_slice_k(rows, 16, K, &part));
    REFUSED(lowbit_weights_slice_k(rows, 16, K + 1, &again), "no slice of K");

    LowbitBytes *bytes;
    LowbitBytesView view = {.size = sizeof view};
    OK(lowbit_weights_to_bytes(part, &bytes));
    OK(lowbit_bytes_view(bytes, &view));
    REFUSED(lowbit_weights_from_bytes(view.data, view.length - 1, &again), "truncated");
    REFUSED(lowbit_moe_weights_from_bytes(view.data, view.length, &block), "lowbit block");
    OK(lowbit_weights_from_bytes(view.data, view.length, &again));
    lowbit_bytes_free(bytes);

    char format[8];
    float whole[KV][K], cut[KV][K - 16];
    OK(lowbit_weights_format(again, format, sizeof format));
    CHECK(strcmp(format, "int4") == 0);
    OK(lowbit_weights_dequantize(k, 0, KV, whole[0]));
    OK(lowbit_weights_dequantize(again, 0, KV, cut[0]));
    REFUSED(lowbit_weights_dequantize(again, 1, KV + 1, cut[0]), "are not rows");
    float energy = 0;
    for (int row = 0; row < KV; row++) {
        CHECK(memcmp(&whole[row][16], cut[row], sizeof cut[row]) == 0);
        energy += cut[row][0] * cut[row][0];
    }
    CHECK(energy > 0);

    LowbitWeights *all[] = {q, k, fused, rows, part, again};
    for (size_t at = 0; at < sizeof all / sizeof *all; at++) lowbit_weights_free(all[at]);
    return 0;
}
