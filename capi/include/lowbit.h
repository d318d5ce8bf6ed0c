// lowbit: low-precision linear layers for LLM inference. Link with -llowbit_c.
// Generated from capi/src by `LOWBIT_WRITE_HEADER=1 cargo test -p lowbit-c --test header`.
//
// - A call gives a status, and writes `out` only when that is LOWBIT_STATUS_OK. No call unwinds.
// - Each pointer is null, which is an error unless its description allows it, or is valid for what that
//   description says. Text is UTF-8 and ends in a NUL.
// - Zero a struct before you fill it. If its first field is `size`, set that to the struct's `sizeof`, even where
//   the call writes the struct.
// - Threads may share a handle. Free it once, when no call is using it; freeing null does nothing.

#ifndef LOWBIT_H
#define LOWBIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Every matrix, embeddings and experts included.
#define LOWBIT_LIST_LAYERS 0

// Every module that has experts.
#define LOWBIT_LIST_BLOCKS 1

// The paths of the files that hold the tensors, and of any index of them.
#define LOWBIT_LIST_FILES 2

// The layer's own: the identity, or SiLU in a gated layer.
#define LOWBIT_ACTIVATION_DEFAULT 0

// `v`
#define LOWBIT_ACTIVATION_IDENTITY 1

// `max(v, 0)`
#define LOWBIT_ACTIVATION_RELU 2

// GELU, in its tanh form.
#define LOWBIT_ACTIVATION_GELU 3

// `v / (1 + exp(-v))`
#define LOWBIT_ACTIVATION_SILU 4

// `max(v, 0)^2`
#define LOWBIT_ACTIVATION_RELU_SQUARED 5

// Scores are the softmax over all experts.
#define LOWBIT_SCORING_SOFTMAX 1

// Each score is the sigmoid of its logit.
#define LOWBIT_SCORING_SIGMOID 2

// `up * activation(gate)`
#define LOWBIT_GATING_ACTIVATED 0

// gpt-oss's `(clamp(up, -limit, limit) + 1) * g * sigmoid(alpha * g)`, with `g = min(gate, limit)`.
#define LOWBIT_GATING_CLAMPED 1

// IEEE half precision.
#define LOWBIT_DTYPE_F16 1

// bfloat16.
#define LOWBIT_DTYPE_BF16 2

// IEEE single precision.
#define LOWBIT_DTYPE_F32 3

// FP8 with four exponent bits and no infinity.
#define LOWBIT_DTYPE_E4M3 4

// The quantised x of a ternary layer.
#define LOWBIT_DTYPE_I8 5

// Expert ids: 32 bits, signed.
#define LOWBIT_DTYPE_I32 6

// Expert ids: 32 bits, unsigned.
#define LOWBIT_DTYPE_U32 7

// Expert ids: 64 bits, signed.
#define LOWBIT_DTYPE_I64 8

// No scales; in a layer's options, whatever the weights say.
#define LOWBIT_SCALING_NONE 0

// One scale.
#define LOWBIT_SCALING_TENSOR 1

// A scale for each row: a token of x, or a channel of the weights.
#define LOWBIT_SCALING_ROW 2

// A scale for each 128 columns of a row of x, or for each 128 x 128 weights.
#define LOWBIT_SCALING_BLOCK 3

// One scale that was calibrated beforehand.
#define LOWBIT_SCALING_STATIC 4

// An expert's `[I, H]` layer that goes through the activation.
#define LOWBIT_PROJECTION_GATE 0

// Its other `[I, H]` layer.
#define LOWBIT_PROJECTION_UP 1

// Its `[H, I]` layer.
#define LOWBIT_PROJECTION_DOWN 2

// Output channels, as for `lowbit_weights_slice_n`.
#define LOWBIT_AXIS_N 0

// Input channels, as for `lowbit_weights_slice_k`.
#define LOWBIT_AXIS_K 1

// How a call ended. `lowbit_last_error` has the message.
typedef enum {
  // It succeeded.
  LOWBIT_STATUS_OK = 0,
  // An argument was refused, and nothing was launched.
  LOWBIT_STATUS_INVALID = 1,
  // This device cannot do what was asked.
  LOWBIT_STATUS_UNSUPPORTED = 2,
  // There is no such GPU, or no driver.
  LOWBIT_STATUS_NO_GPU = 3,
  // Host or device memory ran out. The device is still usable.
  LOWBIT_STATUS_OUT_OF_MEMORY = 4,
  // The driver is unusable, or a call into it failed.
  LOWBIT_STATUS_CUDA = 5,
  // A checkpoint could not be read.
  LOWBIT_STATUS_CHECKPOINT = 6,
  // A fault in lowbit itself.
  LOWBIT_STATUS_INTERNAL = 7,
} LowbitStatus;

// Owns some bytes on the host.
typedef struct LowbitBytes LowbitBytes;

// A model on disk. Its files are memory-mapped, and must not change while it, or a block's weights from it, live.
// FP8 layers that were made for 16-bit x keep it so, where `lowbit_weights_load` has them quantise x.
typedef struct LowbitCheckpoint LowbitCheckpoint;

// A GPU or the CPU.
typedef struct LowbitDevice LowbitDevice;

// Packed weights on a device, with settings. With `v = alpha * x W^T + beta * c + bias`, a plain layer gives
// `out_scale * activation(v)`, and a gated one `out_scale * v_up * activation(v_gate)`.
typedef struct LowbitLayer LowbitLayer;

// An expert block on a device, with settings. It gives `y = sum_i w_i E_i(x) + shared(x) + beta * c`, over the experts
// that its router or the caller chooses. The same launch gives the same bits.
typedef struct LowbitMoe LowbitMoe;

// A mixture of experts, or one rank's part of it, on the host: E experts of hidden size H and inner width I.
typedef struct LowbitMoeWeights LowbitMoeWeights;

// `[N, K]` weights with their scales and bias, in host memory. Each constructor copies what it is given.
typedef struct LowbitWeights LowbitWeights;

// `y = bf16(x w^T / s * ws)` on BitNet's packed weights. The matrices are dense, and on the device.
typedef struct {
  // `[M, K]`, at a multiple of 16 bytes.
  const int8_t *x;
  // BitNet's `[N, K / 4]` bytes, at a multiple of 16.
  const int8_t *w;
  // bf16 `[M, N]`.
  void *y;
  // bf16 `[M]`.
  const void *s;
  // A bf16 for each part.
  const void *ws;
  // Tokens, from 0.
  int m;
  // A multiple of 16.
  int n;
  // A multiple of 32, up to 2^19.
  int k;
  // From 1 to 8.
  size_t parts;
  // In host memory: each part's rows, which add up to N.
  const int *part_rows;
  // A `cudaStream_t`.
  void *stream;
} LowbitBitnet;

// A row-major matrix on the device.
typedef struct {
  // The first element.
  const void *data;
  // Elements from one row to the next.
  size_t stride;
  // `LOWBIT_DTYPE_*`.
  uint32_t dtype;
} LowbitMatrix;

// The operands of one call. Set to zero what the layer does not use. Pointers are the device's.
typedef struct {
  // Rows of x, y and c.
  size_t m;
  // `[M, K]`.
  LowbitMatrix x;
  // `[M, N]`, which is written. It overlaps nothing, except that c may be exactly y.
  LowbitMatrix y;
  // `[M, N]`, which beta multiplies.
  LowbitMatrix c;
  // The scales of an e4m3 x, which multiply, or of an int8 x, which divide.
  const float *x_scales;
  // `LOWBIT_SCALING_*`: `x_scales` is null, `[1]`, `[M]` or `[M, ceil(K / 128)]`.
  uint32_t x_scaling;
  // For experts: E + 1 prefix sums over packed rows.
  const int32_t *prefix_sums;
  // For experts, instead: E counts over a padded `[E, P, K]`. M is E x P.
  const int32_t *counts;
  // Scratch memory at a multiple of 256 bytes, which no other stream uses meanwhile.
  void *workspace;
  // At least what `lowbit_layer_workspace_bytes` gives.
  size_t workspace_bytes;
  // A `cudaStream_t`.
  void *stream;
} LowbitLaunch;

// A tensor as its file stores it. The pointers are valid until the checkpoint is freed.
typedef struct {
  // `sizeof(LowbitStoredTensor)`, which the caller sets.
  size_t size;
  // Row-major, little-endian and read-only. It need not be aligned.
  const void *data;
  // The length of `data`.
  size_t bytes;
  // `rank` dimensions, outermost first.
  const size_t *shape;
  // 0 for a single number.
  size_t rank;
  // `LOWBIT_DTYPE_*`, or 0 for any other type.
  uint32_t dtype;
} LowbitStoredTensor;

// A layer's settings. Start from `lowbit_options_default`.
typedef struct {
  // The factor of the product.
  float alpha;
  // The factor of c.
  float beta;
  // The factor of the result.
  float out_scale;
  // `LOWBIT_ACTIVATION_*`.
  uint32_t activation;
  // `LOWBIT_SCALING_*`: how an FP8 or sparse layer quantises 16-bit x.
  uint32_t x_scaling;
  // For `LOWBIT_SCALING_STATIC`.
  float static_scale;
  // Leaves FP8 sums in the tensor cores' accumulator, which keeps fewer bits than f32.
  bool fast_accumulation;
  // On Hopper, starts to load the weights while the stream's previous kernel ends.
  bool dependent_launch;
} LowbitOptions;

// A layer's sizes.
typedef struct {
  // Output channels.
  size_t n;
  // Input channels.
  size_t k;
  // The GPU memory of the weights, scales, bias and norm.
  size_t device_bytes;
} LowbitLayerSizes;

// The operands of `lowbit_layer_lookup`.
typedef struct {
  // `sizeof(LowbitLookup)`.
  size_t size;
  // Rows of y.
  size_t m;
  // `[M]`, on the device.
  const void *ids;
  // `LOWBIT_DTYPE_I32`, `_U32` or `_I64`; or 0, with null ids, for the first M rows in order.
  uint32_t id_dtype;
  // `[M, K]`, in f16, bf16 or f32.
  LowbitMatrix y;
  // A `cudaStream_t`.
  void *stream;
} LowbitLookup;

// A block's settings, each of which starts as zero.
typedef struct {
  // `sizeof(LowbitMoeOptions)`.
  size_t size;
  // Leaves FP8 sums in the tensor cores' accumulator, which keeps fewer bits than f32.
  bool fast_accumulation;
  // On Hopper, makes each kernel wait for the end of the one before it.
  bool no_dependent_launch;
  // The factor of c.
  float beta;
} LowbitMoeOptions;

// A block's sizes.
typedef struct {
  // `sizeof(LowbitMoeSizes)`, which the caller sets.
  size_t size;
  // E, the experts that ids number. A part may hold fewer.
  size_t experts;
  // H, the columns of x and y.
  size_t hidden;
  // The experts that the router chooses for each token, or 0 without a router.
  size_t top_k;
  // The GPU memory of the experts, the router and the norm.
  size_t device_bytes;
} LowbitMoeSizes;

// The operands of one call of a block. Pointers are the device's.
typedef struct {
  // `sizeof(LowbitMoeLaunch)`.
  size_t size;
  // Rows of x, y and c.
  size_t m;
  // `[M, H]`, in f16 or bf16.
  LowbitMatrix x;
  // `[M, H]` in f16, bf16 or f32, which is written. It overlaps nothing, except that c may be exactly y.
  LowbitMatrix y;
  // `[M, H]` in any of those types, which beta multiplies. Of a block's parts, give it to only one.
  LowbitMatrix c;
  // `[M, top_k]` experts, dense and unsorted; -1 means none. If this and the next three are zero, the router chooses.
  const void *ids;
  // `LOWBIT_DTYPE_I32`, `LOWBIT_DTYPE_U32` or `LOWBIT_DTYPE_I64`.
  uint32_t id_dtype;
  // `[M, top_k]`: what multiplies each one's output.
  const float *weights;
  // The columns of `ids` and `weights`. It need not be the router's.
  size_t top_k;
  // Scratch memory at a multiple of 256 bytes, which no other stream uses meanwhile.
  void *workspace;
  // At least what `lowbit_moe_workspace_bytes` gives.
  size_t workspace_bytes;
  // A `cudaStream_t`.
  void *stream;
} LowbitMoeLaunch;

// Chooses each token's `top_k` best experts, whose scores become their weights. Of two that tie, the lower id wins.
typedef struct {
  // `sizeof(LowbitRouter)`.
  size_t size;
  // `[E, H]` and not quantised, with any bias. They give the logits.
  const LowbitWeights *weights;
  // The experts of each token.
  size_t top_k;
  // `LOWBIT_SCORING_*`.
  uint32_t scoring;
  // Multiplies the weights, last. It is usually 1.
  float scale;
  // Whether the chosen scores are divided by their sum.
  bool normalize;
  // For sigmoids: `[E]` on the host, added to the scores for ranking but not for weighing; or null.
  const float *correction;
  // For sigmoids: the equal runs that the experts are cut into, or 0. Each ranks by the sum of its best two.
  size_t groups;
  // Experts come from this many of the best groups. 0 keeps all.
  size_t kept_groups;
} LowbitRouter;

// What a block is made of. Each expert's layers may have their own formats, scales and biases.
typedef struct {
  // `sizeof(LowbitMoeParts)`.
  size_t size;
  // E.
  size_t experts;
  // E of `[I, H]`.
  const LowbitWeights *const *gates;
  // E of `[I, H]`.
  const LowbitWeights *const *ups;
  // E of `[H, I]`.
  const LowbitWeights *const *downs;
  // Or null, and then each launch must bring its ids and weights.
  const LowbitRouter *router;
  // The gate of an expert of any inner width that every token takes. Without one, all `shared_*` are null.
  const LowbitWeights *shared_gate;
  // Its up.
  const LowbitWeights *shared_up;
  // Its down.
  const LowbitWeights *shared_down;
  // `[1, H]` and not quantised: the sigmoid of its product with x weighs that expert. Or null, for a weight of 1.
  const LowbitWeights *shared_weighting;
  // `LOWBIT_GATING_*`: how every expert joins gate and up.
  uint32_t gating;
  // For `LOWBIT_GATING_ACTIVATED`: `LOWBIT_ACTIVATION_*`. The default is SiLU.
  uint32_t activation;
  // For `LOWBIT_GATING_CLAMPED`. gpt-oss has 7.
  float limit;
  // For `LOWBIT_GATING_CLAMPED`. gpt-oss has 1.702.
  float alpha;
} LowbitMoeParts;

// The sizes of a block's weights.
typedef struct {
  // `sizeof(LowbitMoeWeightsSizes)`, which the caller sets.
  size_t size;
  // E, the experts that ids number. A part may hold fewer.
  size_t experts;
  // H.
  size_t hidden;
  // I, or that of a slice.
  size_t width;
} LowbitMoeWeightsSizes;

// The operands of `lowbit_quantize`.
typedef struct {
  // Rows.
  size_t m;
  // Columns.
  size_t k;
  // f16 or bf16.
  LowbitMatrix x;
  // Receives e4m3, or int8, which is scaled by row.
  LowbitMatrix values;
  // On the device; receives `[1]`, `[M]` or `[M, ceil(K / 128)]` scales.
  float *scales;
  // `LOWBIT_SCALING_*`, other than `NONE`.
  uint32_t scaling;
  // For `LOWBIT_SCALING_STATIC`.
  float static_scale;
  // A `cudaStream_t`.
  void *stream;
} LowbitQuantize;

// The sizes of a layer's weights.
typedef struct {
  // `sizeof(LowbitWeightsSizes)`, which the caller sets.
  size_t size;
  // Output channels.
  size_t n;
  // Input channels.
  size_t k;
  // A cut of K at a multiple of this leaves every group of scales whole.
  size_t k_multiple;
  // Whether there is a bias.
  bool has_bias;
} LowbitWeightsSizes;

// Where a `LowbitBytes` keeps its bytes, until it is freed.
typedef struct {
  // `sizeof(LowbitBytesView)`, which the caller sets.
  size_t size;
  // The caller may write them too.
  uint8_t *data;
  // How many there are.
  size_t length;
} LowbitBytesView;

// Weight-only int4 or int8: `W[n, k] = (code - zero_point) * scale + zero`.
typedef struct {
  // Output channels.
  size_t n;
  // Input channels.
  size_t k;
  // 4 or 8.
  uint32_t bits;
  // Unsigned codes, row-major. A row starts on a byte, and a byte fills from its lowest bit.
  const uint8_t *codes;
  // The columns that share a scale, or 0 for all. There are `ceil(K / group_size)` groups.
  size_t group_size;
  // `[N, groups]`.
  const float *scales;
  // `[N, groups]`, or null for `2^(bits - 1)`.
  const uint8_t *zero_points;
  // `[N, groups]`, or null.
  const float *zeros;
  // Each column's group (GPTQ's `g_idx`), `[K]`, or null for runs of `group_size`.
  const uint32_t *group_index;
  // `[K]` factors for x, or null.
  const float *act_scale;
  // `[N]`, or null.
  const float *bias;
} LowbitIntWeights;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Queues a product on BitNet's packed weights, whose parts may differ in size. The first call loads a kernel.
LowbitStatus lowbit_bitnet_launch(const LowbitDevice *device,
                                  const LowbitBitnet *operands);

// BitNet's own call: `lowbit_bitnet_launch` on the GPU that holds x. As in BitNet, N is cut into equal parts on
// four shapes: 3840 x 2560 (3), 13824 x 2560 (2), 4800 x 3200 (6) and 20480 x 3200 (2). That gives the wrong scales
// to a QKV matrix of 2560 + 640 + 640 rows. A failure is printed, and is left in `lowbit_last_error`.
void bitlinear_int8xint2(int8_t *x,
                         int8_t *w,
                         void *y,
                         void *s,
                         void *ws,
                         int m,
                         int n,
                         int k,
                         void *stream);

// Makes a layer that shares the packed weights, any norm and the settings of `layer`, which is gated, and FP8 or sparse. Its y is
// e4m3, with a scale for each 128 channels of a token: the bits of a bf16 y that is quantised by blocks.
// Prepare it and size its workspace as any other, and run it with `lowbit_layer_launch_scaled`.
LowbitStatus lowbit_layer_block_scaled_output(const LowbitLayer *layer,
                                              LowbitLayer **out);

// As `lowbit_layer_launch`, for such a layer. `y_scales` receives `[M, ceil(N / 128)]`, which the next layer takes as
// `LOWBIT_SCALING_BLOCK`.
LowbitStatus lowbit_layer_launch_scaled(const LowbitLayer *layer,
                                        const LowbitLaunch *operands,
                                        float *y_scales);

// Opens a Hugging Face model folder, a `.safetensors` file or a GGUF file.
LowbitStatus lowbit_checkpoint_open(const char *path, LowbitCheckpoint **out);

// Gives the number of names in a `LOWBIT_LIST_*`.
LowbitStatus lowbit_checkpoint_count(const LowbitCheckpoint *checkpoint,
                                     uint32_t list,
                                     size_t *out);

// Gives one name of a `LOWBIT_LIST_*`, which is valid until the checkpoint is freed.
LowbitStatus lowbit_checkpoint_name(const LowbitCheckpoint *checkpoint,
                                    uint32_t list,
                                    size_t index,
                                    const char **out);

// Gives whether a layer's weights are quantised, mostly without reading them.
LowbitStatus lowbit_checkpoint_is_quantized(const LowbitCheckpoint *checkpoint,
                                            const char *name,
                                            bool *out);

// Reads a layer, with its scales and bias.
LowbitStatus lowbit_checkpoint_linear(const LowbitCheckpoint *checkpoint,
                                      const char *name,
                                      LowbitWeights **out);

// Opens an expert block, as `lowbit_moe_weights_load` does. It stays usable after the checkpoint is freed.
LowbitStatus lowbit_checkpoint_moe(const LowbitCheckpoint *checkpoint,
                                   const char *name,
                                   LowbitMoeWeights **out);

// Finds any tensor, such as a norm's weight, by its full name.
LowbitStatus lowbit_checkpoint_tensor(const LowbitCheckpoint *checkpoint,
                                      const char *name,
                                      LowbitStoredTensor *out);

// Frees the checkpoint. Weights that were read from it stay usable.
void lowbit_checkpoint_free(LowbitCheckpoint *checkpoint);

// Opens a GPU in its primary context, which the CUDA runtime and PyTorch use too.
LowbitStatus lowbit_device_cuda(size_t ordinal, LowbitDevice **out);

// Opens the CPU. Its device pointers are ordinary ones, and its launches end before they return.
LowbitStatus lowbit_device_cpu(LowbitDevice **out);

// Writes the device's name, cut to fit `capacity` bytes with its NUL.
LowbitStatus lowbit_device_describe(const LowbitDevice *device, char *out, size_t capacity);

// Frees the handle. Its layers stay usable.
void lowbit_device_free(LowbitDevice *device);

// Makes a layer that shares the packed weights, any norm and the settings of `layer`. If `invariant`, a token's bits depend only
// on that token and the weights: not on M, its place or the tuner. It refuses x that the layer scales by tensor.
// `lowbit_layer_with_options` keeps this setting.
LowbitStatus lowbit_layer_batch_invariant(const LowbitLayer *layer,
                                          bool invariant,
                                          LowbitLayer **out);

// The same for an expert block.
LowbitStatus lowbit_moe_batch_invariant(const LowbitMoe *block, bool invariant, LowbitMoe **out);

// The settings with which a layer starts.
LowbitOptions lowbit_options_default(void);

// Packs weights and copies them to the device. With a `gate` that is not null, `weights` is the up half of a gated pair.
LowbitStatus lowbit_layer_new(const LowbitDevice *device,
                              const LowbitWeights *weights,
                              const LowbitWeights *gate,
                              LowbitLayer **out);

// As `lowbit_layer_new`, for `count` FP8 or sparse experts that run in one launch.
LowbitStatus lowbit_layer_experts(const LowbitDevice *device,
                                  size_t count,
                                  const LowbitWeights *const *weights,
                                  const LowbitWeights *const *gates,
                                  LowbitLayer **out);

// Makes a layer that shares the packed weights and any norm of `layer`, and has these settings.
LowbitStatus lowbit_layer_with_options(const LowbitLayer *layer,
                                       const LowbitOptions *options,
                                       LowbitLayer **out);

// Makes the layer apply RMSNorm to x, in place of any earlier norm: `x * rsqrt(mean(x^2) + epsilon) * weight`, or with
// `one_plus`, Gemma's `1 + weight`. `weight` has `length` elements on the host, which must be K, and is copied.
// The layer then takes only f16 or bf16 x. If the call fails, the layer is as it was.
//
// It changes the handle, so no other call may be using that. Prepare it again, and capture its graphs again.
// Layers that were made from it earlier do not change.
LowbitStatus lowbit_layer_rms_norm(LowbitLayer *layer,
                                   const float *weight,
                                   size_t length,
                                   float epsilon,
                                   bool one_plus);

// Makes a layer that shares the packed int4 or MXFP4 weights, any norm and the settings of `layer`, and rounds x to e4m3 in calls of at
// least `tokens`. That needs Hopper or the CPU, and adds an error of about 3% of y's norm.
LowbitStatus lowbit_layer_fp8_prompts(const LowbitLayer *layer,
                                      size_t tokens,
                                      LowbitLayer **out);

// Gives the layer's sizes.
LowbitStatus lowbit_layer_sizes(const LowbitLayer *layer, LowbitLayerSizes *out);

// Writes which kernel runs `m` tokens, cut to fit `capacity` bytes with its NUL.
LowbitStatus lowbit_layer_describe(const LowbitLayer *layer, size_t m, char *out, size_t capacity);

// Loads every kernel that up to `max_m` tokens need, so that no launch has to.
LowbitStatus lowbit_layer_prepare(const LowbitLayer *layer, size_t max_m);

// Gives the workspace that is enough for any launch of up to `max_m` tokens.
LowbitStatus lowbit_layer_workspace_bytes(const LowbitLayer *layer, size_t max_m, size_t *out);

// Queues the layer. After `lowbit_layer_prepare` it never allocates, copies or waits, so a graph can capture it.
// The memory must stay valid until the work ends, and the layer for as long as a graph holds the launch.
LowbitStatus lowbit_layer_launch(const LowbitLayer *layer,
                                 const LowbitLaunch *operands);

// Gives, and clears, whether a finished launch met a routing table that decreased or passed the buffers.
// Such a launch stays within bounds, but its output means nothing. Wait for the stream first.
LowbitStatus lowbit_layer_take_routing_fault(const LowbitLayer *layer,
                                             bool *out);

// Frees the layer. The last one that shares some weights waits for work in flight, and frees those too.
void lowbit_layer_free(LowbitLayer *layer);

// Queues the writing of rows of the layer's weights, so that one layer serves as embeddings and as a tied head. No bias,
// norm or option applies. An id that is no row gives NaN. After `lowbit_layer_prepare`, a graph can capture it.
LowbitStatus lowbit_layer_lookup(const LowbitLayer *layer,
                                 const LowbitLookup *operands);

// Packs a block's experts and copies them to the device. For a GPU it reads a checkpoint's one at a time.
LowbitStatus lowbit_moe_new(const LowbitDevice *device,
                            const LowbitMoeWeights *weights,
                            LowbitMoe **out);

// Makes a block that shares the packed weights, any norm and the routing status of `block`, and has these settings.
LowbitStatus lowbit_moe_with_options(const LowbitMoe *block,
                                     const LowbitMoeOptions *options,
                                     LowbitMoe **out);

// As `lowbit_layer_rms_norm`, with a `length` of H. The norm comes before the router and every expert, and c has none.
LowbitStatus lowbit_moe_rms_norm(LowbitMoe *block,
                                 const float *weight,
                                 size_t length,
                                 float epsilon,
                                 bool one_plus);

// Gives the block's sizes.
LowbitStatus lowbit_moe_sizes(const LowbitMoe *block, LowbitMoeSizes *out);

// Writes which kernels run `m` tokens with `top_k` experts each, cut to fit `capacity` bytes with its NUL.
LowbitStatus lowbit_moe_describe(const LowbitMoe *block,
                                 size_t m,
                                 size_t top_k,
                                 char *out,
                                 size_t capacity);

// Loads every kernel that up to `max_m` tokens with `top_k` experts each need, so that no launch has to.
LowbitStatus lowbit_moe_prepare(const LowbitMoe *block,
                                size_t max_m,
                                size_t top_k);

// Gives the workspace that is enough for any launch of up to `max_m` tokens with `top_k` experts each, whoever
// chooses them.
LowbitStatus lowbit_moe_workspace_bytes(const LowbitMoe *block,
                                        size_t max_m,
                                        size_t top_k,
                                        size_t *out);

// Queues the block. After `lowbit_moe_prepare`, on a GPU, it never allocates, copies or waits, and one captured graph
// serves any routing. An id that is out of range counts as -1, and sets the routing status.
// The memory must stay valid until the work ends, and the block for as long as a graph holds the launch.
LowbitStatus lowbit_moe_launch(const LowbitMoe *block,
                               const LowbitMoeLaunch *operands);

// Gives the device's address of a word that a launch sets to 1 if an id is neither -1 nor an expert's. An engine can
// copy it back with its other results. It lives as long as the block.
LowbitStatus lowbit_moe_routing_status(const LowbitMoe *block,
                                       const uint32_t **out);

// Gives, and clears, whether a finished launch set the routing status. Wait for the stream first.
LowbitStatus lowbit_moe_take_routing_fault(const LowbitMoe *block, bool *out);

// Frees the block. The last one that shares some weights waits for work in flight, and frees those too.
void lowbit_moe_free(LowbitMoe *block);

// Makes a block's weights from copies of its parts.
LowbitStatus lowbit_moe_weights_new(const LowbitMoeParts *parts, LowbitMoeWeights **out);

// Opens the expert block `name` of a Hugging Face model folder, with the routing that its `config.json` gives.
// Experts stay in the files until `lowbit_moe_new` reads them, so those must not change while the handle or a slice of
// it lives.
LowbitStatus lowbit_moe_weights_load(const char *path,
                                     const char *name,
                                     LowbitMoeWeights **out);

// Makes the part that holds the experts from `start` to before `end`. They keep their ids, and a choice of another adds
// nothing. The part with the first expert has the shared one, so the parts' outputs add up to the whole's.
LowbitStatus lowbit_moe_weights_slice_experts(const LowbitMoeWeights *weights,
                                              size_t start,
                                              size_t end,
                                              LowbitMoeWeights **out);

// Makes the part that holds the columns from `start` to before `end` of every expert's inner width, and the same share
// of the shared expert's. The parts' outputs add up to the whole's.
LowbitStatus lowbit_moe_weights_slice_width(const LowbitMoeWeights *weights,
                                            size_t start,
                                            size_t end,
                                            LowbitMoeWeights **out);

// Gives the sizes of a block's weights.
LowbitStatus lowbit_moe_weights_sizes(const LowbitMoeWeights *weights, LowbitMoeWeightsSizes *out);

// Frees the weights. Slices and blocks that were made from them stay usable.
void lowbit_moe_weights_free(LowbitMoeWeights *weights);

// Queues an activation quantiser, so that several layers can share its result. The first call loads a kernel.
LowbitStatus lowbit_quantize(const LowbitDevice *device,
                             const LowbitQuantize *operands);

// For benchmarks: queues a kernel that only reads `bytes`, a multiple of 16, which no work in flight may write.
// It writes `*out` words to `sums` on the device, at most `capacity`, which add up to those it read, modulo 2^32.
LowbitStatus lowbit_bench_read(const LowbitDevice *device,
                               const void *data,
                               size_t bytes,
                               uint32_t *sums,
                               size_t capacity,
                               void *stream,
                               size_t *out);

// Gives the sizes of a layer's weights.
LowbitStatus lowbit_weights_sizes(const LowbitWeights *weights, LowbitWeightsSizes *out);

// Writes the format's name, such as "int4" or "plain", cut to fit `capacity` bytes with its NUL.
LowbitStatus lowbit_weights_format(const LowbitWeights *weights, char *out, size_t capacity);

// Writes the real values that the rows from `start` to before `end` stand for, row-major, without `act_scale`.
LowbitStatus lowbit_weights_dequantize(const LowbitWeights *weights,
                                       size_t start,
                                       size_t end,
                                       float *out);

// Joins `count` layers that share an input, such as q, k and v, into one whose outputs are theirs side by side.
// Each keeps its scales and bias. They must agree in format, K and groups.
LowbitStatus lowbit_weights_fuse(size_t count,
                                 const LowbitWeights *const *parts,
                                 LowbitWeights **out);

// Makes a column-parallel rank's weights: the output channels from `start` to before `end`.
LowbitStatus lowbit_weights_slice_n(const LowbitWeights *weights,
                                    size_t start,
                                    size_t end,
                                    LowbitWeights **out);

// Makes a row-parallel rank's weights: the input channels from `start` to before `end`. The ranks' results add up,
// and the slice from 0 has the bias.
LowbitStatus lowbit_weights_slice_k(const LowbitWeights *weights,
                                    size_t start,
                                    size_t end,
                                    LowbitWeights **out);

// Quantises plain weights, with their bias. `scheme` and `group_size` are as for `lowbit_weights_quantize`.
LowbitStatus lowbit_weights_quantized(const LowbitWeights *weights,
                                      const char *scheme,
                                      size_t group_size,
                                      LowbitWeights **out);

// Makes a block whose experts' plain layers are quantised as they are read. Other layers, and the router, stay.
LowbitStatus lowbit_moe_weights_quantized(const LowbitMoeWeights *weights,
                                          const char *scheme,
                                          size_t group_size,
                                          LowbitMoeWeights **out);

// Reads one `LOWBIT_PROJECTION_*` of a routed expert.
LowbitStatus lowbit_moe_weights_layer(const LowbitMoeWeights *weights,
                                      size_t expert,
                                      uint32_t projection,
                                      LowbitWeights **out);

// Saves a layer's codes, scales, bias and settings. The same weights always give the same bytes.
LowbitStatus lowbit_weights_to_bytes(const LowbitWeights *weights, LowbitBytes **out);

// Reads what `lowbit_weights_to_bytes` gave.
LowbitStatus lowbit_weights_from_bytes(const uint8_t *data, size_t length, LowbitWeights **out);

// Saves a block, or a part of one, with its routing.
LowbitStatus lowbit_moe_weights_to_bytes(const LowbitMoeWeights *weights, LowbitBytes **out);

// Reads what `lowbit_moe_weights_to_bytes` gave.
LowbitStatus lowbit_moe_weights_from_bytes(const uint8_t *data,
                                           size_t length,
                                           LowbitMoeWeights **out);

// Gives where the bytes are. No other call may be using the handle.
LowbitStatus lowbit_bytes_view(LowbitBytes *bytes, LowbitBytesView *out);

// Frees the bytes.
void lowbit_bytes_free(LowbitBytes *bytes);

// Gives a layer's sizes, for which it reads only its scales and its first row. `scheme` and `group_size` are as for
// `lowbit_checkpoint_slice`.
LowbitStatus lowbit_checkpoint_sizes(const LowbitCheckpoint *checkpoint,
                                     const char *name,
                                     const char *scheme,
                                     size_t group_size,
                                     LowbitWeightsSizes *out);

// Gives what slicing a layer from `start` to before `end` of a `LOWBIT_AXIS_*` would, but reads only that slice where
// the format allows. Unless `scheme` is null, a plain layer is quantised first, as by `lowbit_weights_quantized`.
LowbitStatus lowbit_checkpoint_slice(const LowbitCheckpoint *checkpoint,
                                     const char *name,
                                     uint32_t axis,
                                     size_t start,
                                     size_t end,
                                     const char *scheme,
                                     size_t group_size,
                                     LowbitWeights **out);

// Gives what `lowbit_moe_weights_slice_experts` makes of `lowbit_checkpoint_moe`, but reads nothing of another expert.
LowbitStatus lowbit_checkpoint_moe_experts(const LowbitCheckpoint *checkpoint,
                                           const char *name,
                                           size_t start,
                                           size_t end,
                                           LowbitMoeWeights **out);

// Gives the columns at whose multiples `lowbit_moe_weights_slice_width` leaves the first expert's groups of scales whole.
LowbitStatus lowbit_moe_weights_width_multiple(const LowbitMoeWeights *weights,
                                               size_t *out);

// The message of this thread's latest failed call, in UTF-8, or "" if there was none.
// It stays valid until another call fails on this thread.
const char *lowbit_last_error(void);

// Makes int4 or int8 weights.
LowbitStatus lowbit_weights_int(const LowbitIntWeights *source, LowbitWeights **out);

// Makes ternary weights. `codes` holds each weight plus 2 in two bits, laid out as in `LowbitIntWeights`.
// `scales` is `[N]`, and `bias` is `[N]` or null.
LowbitStatus lowbit_weights_ternary(size_t n,
                                    size_t k,
                                    const uint8_t *codes,
                                    const float *scales,
                                    const float *bias,
                                    LowbitWeights **out);

// Makes FP8 weights from row-major e4m3 `values`. With `sparse`, they must be 2:4, and are compressed.
// By `scaling`, `scales` is `[1]`, `[N]` or `[ceil(N / 128), ceil(K / 128)]`. `bias` is `[N]` or null.
LowbitStatus lowbit_weights_fp8(size_t n,
                                size_t k,
                                const uint8_t *values,
                                uint32_t scaling,
                                const float *scales,
                                const float *bias,
                                bool sparse,
                                LowbitWeights **out);

// Makes MXFP4 weights. `codes` is e2m1, `[N, ceil(K / 2)]` bytes with column 2j in the low nibble of byte j.
// `scales` is e8m0, `[N, ceil(K / 32)]`, and each multiplies by `2^(byte - 127)`. `bias` is `[N]` or null.
LowbitStatus lowbit_weights_mxfp4(size_t n,
                                  size_t k,
                                  const uint8_t *codes,
                                  const uint8_t *scales,
                                  const float *bias,
                                  LowbitWeights **out);

// Makes NVFP4 weights, from `codes` as for MXFP4. `scales` is e4m3, `[N, ceil(K / 16)]`. By `scaling`,
// `global_scales` is `[1]` or `[N]`. Both kinds of scale multiply. `bias` is `[N]` or null.
LowbitStatus lowbit_weights_nvfp4(size_t n,
                                  size_t k,
                                  const uint8_t *codes,
                                  const uint8_t *scales,
                                  uint32_t scaling,
                                  const float *global_scales,
                                  const float *bias,
                                  LowbitWeights **out);

// Quantises row-major f16, bf16 or f32 `values`. `scheme` is "int4", "int8", "ternary", "fp8", "sparse-fp8",
// "mxfp4", "nvfp4" or "w8a8".
// A `group_size` of 0 is the scheme's own. `bias` is `[N]` or null.
LowbitStatus lowbit_weights_quantize(size_t n,
                                     size_t k,
                                     const void *values,
                                     uint32_t dtype,
                                     const char *scheme,
                                     size_t group_size,
                                     const float *bias,
                                     LowbitWeights **out);

// Makes weights that are not quantised, from row-major f16, bf16 or f32 `values`. `bias` is `[N]` or null.
// They also serve as a block's router and its shared expert's gate. Only the CPU runs f32 ones as a layer or in an expert.
LowbitStatus lowbit_weights_plain(size_t n,
                                  size_t k,
                                  const void *values,
                                  uint32_t dtype,
                                  const float *bias,
                                  LowbitWeights **out);

// Reads the layer `name` of a Hugging Face model folder or a `.safetensors` file. It opens the files anew, so for
// many layers use `lowbit_checkpoint_open`.
LowbitStatus lowbit_weights_load(const char *path,
                                 const char *name,
                                 LowbitWeights **out);

// Frees the weights. Layers made from them stay usable.
void lowbit_weights_free(LowbitWeights *weights);

// Makes the same integer or dense FP8 weights for an x that the tensor cores take as `dtype`.
//
// - `LOWBIT_DTYPE_I8` makes W8A8 of int8 weights. `scaling` is `LOWBIT_SCALING_ROW`, or `_STATIC` with any `zero_point`.
// - `LOWBIT_DTYPE_E4M3` makes W4A8 of int4 weights, or FP8 with quantised x.
// - `LOWBIT_DTYPE_F16` and `_BF16` both leave x in 16 bits, and take `LOWBIT_SCALING_NONE`.
LowbitStatus lowbit_weights_with_x(const LowbitWeights *weights,
                                   uint32_t dtype,
                                   uint32_t scaling,
                                   float static_scale,
                                   int zero_point,
                                   LowbitWeights **out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* LOWBIT_H */
