// The entry points of the three passes, for either backend's run_pass.
#pragma once

#define PASS_KERNEL(pass)                                     \
  extern "C" __global__ void __launch_bounds__(kThreads, 1)   \
      pass##_pass(const __grid_constant__ BackwardParams p) { \
    run_pass<Pass::pass>(p);                                  \
  }
PASS_KERNEL(dq)
PASS_KERNEL(dk)
PASS_KERNEL(dv)
