/* The loops for x86-64 processors with AVX2. */

#include "core.h"

#ifdef HAS_X86_VARIANTS
#define TARGET __attribute__((target("avx2")))
#define LOOPS avx2_loops
#define LOOPS_NAME "avx2"
#include "loops.h"
#endif
