/* The loops for x86-64 processors with AVX-512. */

#include "core.h"

#ifdef HAS_X86_VARIANTS
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))
#define LOOPS avx512_loops
#define LOOPS_NAME "avx512"
#include "loops.h"
#endif
