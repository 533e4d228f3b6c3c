#define KILN_AVX2
#include "module.h"

PyMODINIT_FUNC PyInit__avx2() { return kiln::create_module("_avx2"); }
