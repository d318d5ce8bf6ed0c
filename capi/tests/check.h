// What the C tests share. A test ends at the first check that fails.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lowbit.h"

#define CHECK(condition)                                                             \
    do {                                                                             \
        if (!(condition)) {                                                          \
            printf("line %d: %s (%s)\n", __LINE__, #condition, lowbit_last_error()); \
            exit(1);                                                                 \
        }                                                                            \
    } while (0)
#define OK(call) CHECK((call) == LOWBIT_STATUS_OK)
#define REFUSED(call, words) CHECK((call) != LOWBIT_STATUS_OK && strstr(lowbit_last_error(), words))

static inline float from_bf16(uint16_t bf16) {
    uint32_t bits = (uint32_t)bf16 << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
