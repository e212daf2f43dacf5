// Which instructions the wrappers in this folder are made of.
#pragma once

// Turing's run on every later GPU too, where AS_TURING asks for them so that they can be tested.
#if __CUDA_ARCH__ < 800 || AS_TURING
#define TURING 1
#else
#define TURING 0
#endif
