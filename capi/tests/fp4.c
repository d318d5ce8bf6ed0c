// Makes MXFP4 and NVFP4 weights whose sums are known, and checks that bad parts are refused.

#include <math.h>

#include "check.h"

// K ends inside a byte, and one column into a block of either format.
enum { N = 2, K = 33, BYTES = 17, MX_BLOCKS = 2, NV_BLOCKS = 3 };

// Row 0 has 0.5 and -6 in columns 0 and 1, and 3 in the last. Row 1 has 1.5 in column 16.
// The nibble after a row's last column is ignored.
static const uint8_t codes[N * BYTES] = {[0] = 0xf1, [16] = 0x75, [BYTES + 8] = 0x03};

// Frees the weights. x is 2 in column 0, and 1 elsewhere.
static bool sums_are(LowbitWeights *weights, float first, float second) {
    uint16_t x[K] = {0x4000}, y[N];
    for (int at = 1; at < K; at++) x[at] = 0x3f80;
    LowbitLaunch launch = {.m = 1, .x = {x, K, LOWBIT_DTYPE_BF16}, .y = {y, N, LOWBIT_DTYPE_BF16}};
    LowbitDevice *device;
    LowbitLayer *layer;
    OK(lowbit_device_cpu(&device));
    OK(lowbit_layer_new(device, weights, NULL, &layer));
    OK(lowbit_layer_launch(layer, &launch));
    lowbit_layer_free(layer);
    lowbit_weights_free(weights);
    lowbit_device_free(device);
    return from_bf16(y[0]) == first && from_bf16(y[1]) == second;
}

static void check_mxfp4(void) {
    // 1 and 4; 0.5 and 1.
    const uint8_t scales[N * MX_BLOCKS] = {127, 129, 126, 127};
    const uint8_t spoilt[N * MX_BLOCKS] = {127, 127, 255, 127}, vast[N * MX_BLOCKS] = {254, 127, 127, 127};
    const float bias[N] = {10, 20}, bad_bias[N] = {0, INFINITY};
    LowbitWeights *weights = NULL;
    REFUSED(lowbit_weights_mxfp4(N, K, codes, spoilt, NULL, &weights), "NaN");
    REFUSED(lowbit_weights_mxfp4(N, K, codes, vast, NULL, &weights), "row 0, column 1");
    REFUSED(lowbit_weights_mxfp4(N, K, codes, scales, bad_bias, &weights), "bias");
    REFUSED(lowbit_weights_mxfp4(N, K, NULL, scales, NULL, &weights), "`codes` is null");
    REFUSED(lowbit_weights_mxfp4(N, K, codes, NULL, NULL, &weights), "`scales` is null");
    REFUSED(lowbit_weights_mxfp4(N, 0, codes, scales, NULL, &weights), "K (input channels)");
    REFUSED(lowbit_weights_mxfp4(SIZE_MAX, K, codes, scales, NULL, &weights), "N (output channels)");
    CHECK(weights == NULL);
    OK(lowbit_weights_mxfp4(N, K, codes, scales, bias, &weights));
    CHECK(sums_are(weights, 1 - 6 + 12 + 10, 0.75f + 20));
}

static void check_nvfp4(void) {
    // 1, 1 and 4; 1, 1.5 and 1.
    const uint8_t scales[N * NV_BLOCKS] = {0x38, 0x38, 0x48, 0x38, 0x3c, 0x38};
    const uint8_t spoilt[N * NV_BLOCKS] = {[4] = 0x7f};
    const float global[N] = {2, 8}, bad_global[N] = {1, NAN}, bias[N] = {10, 20};
    const uint32_t tensor = LOWBIT_SCALING_TENSOR, row = LOWBIT_SCALING_ROW, block = LOWBIT_SCALING_BLOCK;
    LowbitWeights *weights = NULL;
    REFUSED(lowbit_weights_nvfp4(N, K, codes, spoilt, row, global, NULL, &weights), "block-scale");
    REFUSED(lowbit_weights_nvfp4(N, K, codes, scales, row, bad_global, NULL, &weights), "channel-scale");
    REFUSED(lowbit_weights_nvfp4(N, K, codes, scales, tensor, NULL, NULL, &weights), "`global_scales` is null");
    REFUSED(lowbit_weights_nvfp4(N, K, codes, scales, block, global, NULL, &weights), "`scaling` is 3");
    CHECK(weights == NULL);
    OK(lowbit_weights_nvfp4(N, K, codes, scales, tensor, global, NULL, &weights));
    CHECK(sums_are(weights, 2 * (1 - 6 + 12), 2 * 2.25f));
    OK(lowbit_weights_nvfp4(N, K, codes, scales, row, global, bias, &weights));
    CHECK(sums_are(weights, 2 * (1 - 6 + 12) + 10, 8 * 2.25f + 20));
}

int main(void) {
    check_mxfp4();
    check_nvfp4();
    return 0;
}
