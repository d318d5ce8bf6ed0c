// With no host memory for a copy of the weights, each call gives a code, and the library still works afterwards.

#define _DEFAULT_SOURCE
#include <lowbit.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

// Even at two bits a weight, this is more than malloc can take from what it has reserved already.
enum { N = 1 << 15, K = 1 << 14, SPARE_BYTES = 16 << 20 };

static int failures;

static void expect(int line, LowbitStatus status, LowbitStatus wanted, const char *reason) {
    if (status != wanted || !strstr(lowbit_last_error(), reason)) {
        printf("line %d: status %d, \"%s\"\n", line, (int)status, lowbit_last_error());
        failures++;
    }
}

#define OK(call) expect(__LINE__, call, LOWBIT_STATUS_OK, "")
#define RUNS_OUT(call) expect(__LINE__, call, LOWBIT_STATUS_OUT_OF_MEMORY, "not enough host memory")

static int limit_memory(void) {
    unsigned long pages = 0;
    FILE *sizes = fopen("/proc/self/statm", "r");
    if (!sizes || fscanf(sizes, "%lu", &pages) != 1) return -1;
    fclose(sizes);
    const rlim_t bytes = pages * sysconf(_SC_PAGESIZE) + SPARE_BYTES;
    return setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes});
}

int main(void) {
    const void *zeros = mmap(NULL, 2ul * N * K, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (zeros == MAP_FAILED) return 2;
    LowbitDevice *device = NULL;
    LowbitWeights *held = NULL, *weights = NULL;
    LowbitLayer *layer = NULL;
    OK(lowbit_device_cpu(&device));
    OK(lowbit_weights_fp8(N / 4, K, zeros, LOWBIT_SCALING_ROW, zeros, NULL, false, &held));
    if (limit_memory()) return 2;

    RUNS_OUT(lowbit_weights_int(&(LowbitIntWeights){.n = N, .k = K, .bits = 4, .codes = zeros, .scales = zeros}, &weights));
    RUNS_OUT(lowbit_weights_ternary(N, K, zeros, zeros, NULL, &weights));
    RUNS_OUT(lowbit_weights_fp8(N, K, zeros, LOWBIT_SCALING_ROW, zeros, NULL, false, &weights));
    RUNS_OUT(lowbit_weights_quantize(N, K, zeros, LOWBIT_DTYPE_BF16, "int8", 0, NULL, &weights));
    RUNS_OUT(lowbit_layer_experts(device, 1, (const LowbitWeights *[]){held}, NULL, &layer));
    RUNS_OUT(lowbit_layer_new(device, held, NULL, &layer));
    failures += weights || layer;

    OK(lowbit_weights_quantize(2, 4, zeros, LOWBIT_DTYPE_BF16, "int8", 0, NULL, &weights));
    OK(lowbit_layer_new(device, weights, NULL, &layer));
    return failures != 0;
}
