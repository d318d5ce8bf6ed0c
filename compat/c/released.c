// The constants, layouts and functions of the released header. This builds and links only while today's header and
// library keep them all.

#include <lowbit.h>

#define KEEPS(condition) _Static_assert(condition, #condition)
#define FIELD(type, field, start, end) KEEPS(offsetof(type, field) == start && sizeof((type *)0)->field == end - start)
// Declares a function again, which is an error if the header has another type for it, or none.
#define FUNCTION(result, name, ...) \
    void (*uses_##name)(void) = (void (*)(void))name; \
    result name(__VA_ARGS__)

KEEPS(LOWBIT_ACTIVATION_DEFAULT == 0);
KEEPS(LOWBIT_ACTIVATION_IDENTITY == 1);
KEEPS(LOWBIT_ACTIVATION_RELU == 2);
KEEPS(LOWBIT_ACTIVATION_GELU == 3);
KEEPS(LOWBIT_ACTIVATION_SILU == 4);
KEEPS(LOWBIT_ACTIVATION_RELU_SQUARED == 5);
KEEPS(LOWBIT_DTYPE_F16 == 1);
KEEPS(LOWBIT_DTYPE_BF16 == 2);
KEEPS(LOWBIT_DTYPE_F32 == 3);
KEEPS(LOWBIT_DTYPE_E4M3 == 4);
KEEPS(LOWBIT_DTYPE_I8 == 5);
KEEPS(LOWBIT_SCALING_NONE == 0);
KEEPS(LOWBIT_SCALING_TENSOR == 1);
KEEPS(LOWBIT_SCALING_ROW == 2);
KEEPS(LOWBIT_SCALING_BLOCK == 3);
KEEPS(LOWBIT_SCALING_STATIC == 4);
KEEPS(LOWBIT_STATUS_OK == 0);
KEEPS(LOWBIT_STATUS_INVALID == 1);
KEEPS(LOWBIT_STATUS_UNSUPPORTED == 2);
KEEPS(LOWBIT_STATUS_NO_GPU == 3);
KEEPS(LOWBIT_STATUS_OUT_OF_MEMORY == 4);
KEEPS(LOWBIT_STATUS_CUDA == 5);
KEEPS(LOWBIT_STATUS_CHECKPOINT == 6);
KEEPS(LOWBIT_STATUS_INTERNAL == 7);
KEEPS(sizeof(LowbitStatus) == 4);

KEEPS(sizeof(LowbitMatrix) == 24);
FIELD(LowbitMatrix, data, 0, 8);
FIELD(LowbitMatrix, stride, 8, 16);
FIELD(LowbitMatrix, dtype, 16, 20);

KEEPS(sizeof(LowbitLayerSizes) == 24);
FIELD(LowbitLayerSizes, n, 0, 8);
FIELD(LowbitLayerSizes, k, 8, 16);
FIELD(LowbitLayerSizes, device_bytes, 16, 24);

KEEPS(sizeof(LowbitOptions) == 28);
FIELD(LowbitOptions, alpha, 0, 4);
FIELD(LowbitOptions, beta, 4, 8);
FIELD(LowbitOptions, out_scale, 8, 12);
FIELD(LowbitOptions, activation, 12, 16);
FIELD(LowbitOptions, x_scaling, 16, 20);
FIELD(LowbitOptions, static_scale, 20, 24);
FIELD(LowbitOptions, fast_accumulation, 24, 25);
FIELD(LowbitOptions, dependent_launch, 25, 26);

KEEPS(sizeof(LowbitLaunch) == 136);
FIELD(LowbitLaunch, m, 0, 8);
FIELD(LowbitLaunch, x, 8, 32);
FIELD(LowbitLaunch, y, 32, 56);
FIELD(LowbitLaunch, c, 56, 80);
FIELD(LowbitLaunch, x_scales, 80, 88);
FIELD(LowbitLaunch, x_scaling, 88, 92);
FIELD(LowbitLaunch, prefix_sums, 96, 104);
FIELD(LowbitLaunch, counts, 104, 112);
FIELD(LowbitLaunch, workspace, 112, 120);
FIELD(LowbitLaunch, workspace_bytes, 120, 128);
FIELD(LowbitLaunch, stream, 128, 136);

KEEPS(sizeof(LowbitQuantize) == 88);
FIELD(LowbitQuantize, m, 0, 8);
FIELD(LowbitQuantize, k, 8, 16);
FIELD(LowbitQuantize, x, 16, 40);
FIELD(LowbitQuantize, values, 40, 64);
FIELD(LowbitQuantize, scales, 64, 72);
FIELD(LowbitQuantize, scaling, 72, 76);
FIELD(LowbitQuantize, static_scale, 76, 80);
FIELD(LowbitQuantize, stream, 80, 88);

KEEPS(sizeof(LowbitIntWeights) == 88);
FIELD(LowbitIntWeights, n, 0, 8);
FIELD(LowbitIntWeights, k, 8, 16);
FIELD(LowbitIntWeights, bits, 16, 20);
FIELD(LowbitIntWeights, codes, 24, 32);
FIELD(LowbitIntWeights, group_size, 32, 40);
FIELD(LowbitIntWeights, scales, 40, 48);
FIELD(LowbitIntWeights, zero_points, 48, 56);
FIELD(LowbitIntWeights, zeros, 56, 64);
FIELD(LowbitIntWeights, group_index, 64, 72);
FIELD(LowbitIntWeights, act_scale, 72, 80);
FIELD(LowbitIntWeights, bias, 80, 88);

KEEPS(sizeof(LowbitBitnet) == 80);
FIELD(LowbitBitnet, x, 0, 8);
FIELD(LowbitBitnet, w, 8, 16);
FIELD(LowbitBitnet, y, 16, 24);
FIELD(LowbitBitnet, s, 24, 32);
FIELD(LowbitBitnet, ws, 32, 40);
FIELD(LowbitBitnet, m, 40, 44);
FIELD(LowbitBitnet, n, 44, 48);
FIELD(LowbitBitnet, k, 48, 52);
FIELD(LowbitBitnet, parts, 56, 64);
FIELD(LowbitBitnet, part_rows, 64, 72);
FIELD(LowbitBitnet, stream, 72, 80);

FUNCTION(LowbitStatus, lowbit_bitnet_launch, const LowbitDevice *, const LowbitBitnet *);
FUNCTION(void, bitlinear_int8xint2, int8_t *, int8_t *, void *, void *, void *, int, int, int, void *);
FUNCTION(LowbitStatus, lowbit_device_cuda, size_t, LowbitDevice **);
FUNCTION(LowbitStatus, lowbit_device_cpu, LowbitDevice **);
FUNCTION(LowbitStatus, lowbit_device_describe, const LowbitDevice *, char *, size_t);
FUNCTION(void, lowbit_device_free, LowbitDevice *);
FUNCTION(LowbitOptions, lowbit_options_default, void);
FUNCTION(LowbitStatus, lowbit_layer_new, const LowbitDevice *, const LowbitWeights *, const LowbitWeights *,
         LowbitLayer **);
FUNCTION(LowbitStatus, lowbit_layer_experts, const LowbitDevice *, size_t, const LowbitWeights *const *,
         const LowbitWeights *const *, LowbitLayer **);
FUNCTION(LowbitStatus, lowbit_layer_with_options, const LowbitLayer *, const LowbitOptions *, LowbitLayer **);
FUNCTION(LowbitStatus, lowbit_layer_sizes, const LowbitLayer *, LowbitLayerSizes *);
FUNCTION(LowbitStatus, lowbit_layer_describe, const LowbitLayer *, size_t, char *, size_t);
FUNCTION(LowbitStatus, lowbit_layer_prepare, const LowbitLayer *, size_t);
FUNCTION(LowbitStatus, lowbit_layer_workspace_bytes, const LowbitLayer *, size_t, size_t *);
FUNCTION(LowbitStatus, lowbit_layer_launch, const LowbitLayer *, const LowbitLaunch *);
FUNCTION(LowbitStatus, lowbit_layer_take_routing_fault, const LowbitLayer *, bool *);
FUNCTION(void, lowbit_layer_free, LowbitLayer *);
FUNCTION(LowbitStatus, lowbit_quantize, const LowbitDevice *, const LowbitQuantize *);
FUNCTION(LowbitStatus, lowbit_bench_read, const LowbitDevice *, const void *, size_t, uint32_t *, size_t, void *,
         size_t *);
FUNCTION(const char *, lowbit_last_error, void);
FUNCTION(LowbitStatus, lowbit_weights_int, const LowbitIntWeights *, LowbitWeights **);
FUNCTION(LowbitStatus, lowbit_weights_ternary, size_t, size_t, const uint8_t *, const float *, const float *,
         LowbitWeights **);
FUNCTION(LowbitStatus, lowbit_weights_fp8, size_t, size_t, const uint8_t *, uint32_t, const float *, const float *,
         bool, LowbitWeights **);
FUNCTION(LowbitStatus, lowbit_weights_quantize, size_t, size_t, const void *, uint32_t, const char *, size_t,
         const float *, LowbitWeights **);
FUNCTION(LowbitStatus, lowbit_weights_load, const char *, const char *, LowbitWeights **);
FUNCTION(void, lowbit_weights_free, LowbitWeights *);

int main(void) {
    // It is returned by value.
    const LowbitOptions options = lowbit_options_default();
    return !(options.alpha == 1 && options.beta == 0 && options.out_scale == 1 && options.activation == 0 &&
             options.x_scaling == 0 && options.static_scale == 1 && !options.fast_accumulation &&
             options.dependent_launch);
}
