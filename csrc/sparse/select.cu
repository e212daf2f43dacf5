// The kernels that select for `density`. sageattn256/backends/reference/sparse.py states them in
// torch. They run in this order: arrange, sample, find_directions, project, halve for each level,
// pool, estimate, choose.
#include "sparse/choose.cuh"
#include "sparse/order.cuh"
#include "sparse/pool.cuh"
#include "sparse/project.cuh"
