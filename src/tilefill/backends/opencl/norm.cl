// RMSNorm, and the rounding of its result to the operand of a product: OPERAND_BITS is 32, 16 or 8.
#include "groups.cl"

// 32 products of 8 and a code of 128 stay within half precision, and small values stay clear of its subnormals.
#define LARGEST (OPERAND_BITS == 8 ? 127.0f : 8.0f)

// A work-group for each row. Each block of 32 values also gets its scale and its sum. With no weight there is no norm.
kernel void prepare(global const float8* input, int first_row, int width, global const float8* weight, float eps,
                    global uchar* operand, global float2* blocks) {
  local float shared[MOST_ITEMS];
  const int item = get_local_id(0), items = get_local_size(0), vectors = width / 8;
  const size_t row = get_global_id(1);
  input += (first_row + row) * vectors;

  float8 squares = 0.0f;
  for (int i = item; weight && i < vectors; i += items) squares += input[i] * input[i];
  const float inverse = rsqrt(group_sum(sum8(squares), shared) / width + eps);

  for (int block = item; block < vectors / 4; block += items) {
    float8 x[4], sums = 0.0f, peaks = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = weight ? input[4 * block + i] * inverse * weight[4 * block + i] : input[4 * block + i];
      sums += x[i];
      peaks = fmax(peaks, fabs(x[i]));
    }
    const float4 four = fmax(peaks.lo, peaks.hi);
    const float peak = fmax(fmax(fmax(four.x, four.y), fmax(four.z, four.w)), 1e-30f), sum = sum8(sums);
    const size_t at = row * vectors + 4 * block;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#if OPERAND_BITS == 8
      ((global char8*)operand)[at + i] = convert_char8_sat_rte(x[i] * (LARGEST / peak));
#elif OPERAND_BITS == 16
      vstore_half8(x[i] * (LARGEST / peak), at + i, (global half*)operand);
#else
      ((global float8*)operand)[at + i] = x[i];
#endif
    }
    // Rounding to integers would lose a NaN, so the scale carries it.
    blocks[at / 4] = (float2)(OPERAND_BITS == 32 ? 1.0f : isfinite(sum) ? peak / LARGEST : NAN, sum);
  }
}
