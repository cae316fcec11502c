/* The loops for every processor of the platform: SSE2 on x86-64, and NEON on 64-bit ARM. */

#define TARGET
#define LOOPS baseline_loops
#define LOOPS_NAME "baseline"
#include "loops.h"
