#define KILN_AVX512
#define KILN_BF16_PAIRS
#include "module.h"

PyMODINIT_FUNC PyInit__avx512bf16() { return kiln::create_module("_avx512bf16"); }
