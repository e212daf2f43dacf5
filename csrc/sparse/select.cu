// The kernels that select for `density` and `max_error`. sageattn256/backends/reference/sparse
// states them in torch. They run in this order: arrange, sample, find_directions, project, halve
// for each level, pool, estimate, threshold, choose. Under a budget, take_probes, probe and
// sum_errors come before threshold.
#include "sparse/choose.cuh"
#include "sparse/estimate.cuh"
#include "sparse/order.cuh"
#include "sparse/pool.cuh"
#include "sparse/probes.cuh"
#include "sparse/project.cuh"
#include "sparse/sum_errors.cuh"
