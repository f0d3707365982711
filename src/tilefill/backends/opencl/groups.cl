// Reductions over a one-dimensional work-group of a power of two items. Every item must call, and all get the result.
#define MOST_ITEMS 256

#if SUBGROUPS
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#define SHARE(reduce, value, shared)                                       \
  const float reduced = reduce(value);                                     \
  if (get_sub_group_local_id() == 0) shared[get_sub_group_id()] = reduced; \
  const int shares = get_num_sub_groups();
#else
#define SHARE(reduce, value, shared) \
  shared[get_local_id(0)] = value;   \
  const int shares = get_local_size(0);
#endif

#define REDUCTION(name, reduce, combine, identity)                                \
  float name(float value, local float* shared) {                                  \
    SHARE(reduce, value, shared)                                                  \
    barrier(CLK_LOCAL_MEM_FENCE);                                                 \
    float4 four = identity;                                                       \
    for (int i = 0; i < shares / 4; ++i) four = combine(four, vload4(i, shared)); \
    float all = combine(combine(four.x, four.y), combine(four.z, four.w));        \
    for (int i = shares / 4 * 4; i < shares; ++i) all = combine(all, shared[i]);  \
    barrier(CLK_LOCAL_MEM_FENCE);                                                 \
    return all;                                                                   \
  }

#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
REDUCTION(group_sum, sub_group_reduce_add, PLUS, 0.0f)
REDUCTION(group_max, sub_group_reduce_max, LARGER, -INFINITY)

float sum8(float8 x) { return dot(x.lo + x.hi, (float4)1.0f); }
