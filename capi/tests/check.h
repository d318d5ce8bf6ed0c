// Ends a test at the first check that fails.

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
