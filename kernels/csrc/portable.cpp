#include "module.h"

PyMODINIT_FUNC PyInit__portable() { return kiln::create_module("_portable"); }
