// Gives a layer a norm, replaces it, and checks that a refused one changes nothing.

#include <math.h>

#include "check.h"

enum { K = 4 };

// The one output for a token of fours.
static float run(const LowbitLayer *layer) {
    uint16_t x[K] = {0x4080, 0x4080, 0x4080, 0x4080}, y = 0;
    LowbitLaunch launch = {.m = 1, .x = {x, K, LOWBIT_DTYPE_BF16}, .y = {&y, 1, LOWBIT_DTYPE_BF16}};
    OK(lowbit_layer_launch(layer, &launch));
    return from_bf16(y);
}

int main(void) {
    const uint8_t ones[K] = {129, 129, 129, 129};
    const float scale = 1, weight[K] = {1, 2, 3, 4}, spoilt[K] = {1, NAN, 3, 4};
    LowbitIntWeights parts = {.n = 1, .k = K, .bits = 8, .codes = ones, .scales = &scale};
    LowbitOptions doubled = lowbit_options_default();
    doubled.alpha = 2;
    LowbitDevice *device;
    LowbitWeights *weights;
    LowbitLayer *layer, *earlier, *later;
    OK(lowbit_device_cpu(&device));
    OK(lowbit_weights_int(&parts, &weights));
    OK(lowbit_layer_new(device, weights, NULL, &layer));
    OK(lowbit_layer_with_options(layer, &doubled, &earlier));

    OK(lowbit_layer_rms_norm(layer, weight, K, 0, false));
    CHECK(run(layer) == 10);
    OK(lowbit_layer_with_options(layer, &doubled, &later));
    OK(lowbit_layer_rms_norm(layer, weight, K, 48, true));
    CHECK(run(layer) == 7 && run(earlier) == 32 && run(later) == 20);

    REFUSED(lowbit_layer_rms_norm(layer, weight, K - 1, 0, false), "has 3 elements");
    REFUSED(lowbit_layer_rms_norm(layer, spoilt, K, 0, false), "element 1");
    REFUSED(lowbit_layer_rms_norm(layer, weight, K, -1, false), "epsilon");
    REFUSED(lowbit_layer_rms_norm(layer, NULL, K, 0, false), "`weight` is null");
    REFUSED(lowbit_layer_rms_norm(NULL, weight, K, 0, false), "`layer` is null");
    CHECK(run(layer) == 7);

    lowbit_layer_free(later);
    lowbit_layer_free(earlier);
    lowbit_layer_free(layer);
    lowbit_weights_free(weights);
    lowbit_device_free(device);
    return 0;
}
