#define KILN_AVX512
#include "module.h"

PyMODINIT_FUNC PyInit__avx512() { return kiln::create_module("_avx512"); }
