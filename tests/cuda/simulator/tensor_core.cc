// A matrix product with the rounding of a tensor core (Fasi, Higham, Mikaitis and Pranesh 2021,
// PeerJ Computer Science 7:e330). Products of float16 values are exact. Each instruction adds 16
// of them to the accumulator, truncating every addend to 24 bits below the largest, and then
// truncates the sum to float32.
#include <math.h>
#include <stdlib.h>

const int DEPTH_STEP = 16;  // products per instruction
const int LANES = 8;        // columns that the compiler vectorizes over

static inline int get_bits(float value) { return __builtin_bit_cast(int, value); }
static inline float from_bits(int bits) { return __builtin_bit_cast(float, bits); }

// out (rows, columns) = left (rows, depth) @ right (depth, columns), all in C order.
// `depth` is a multiple of DEPTH_STEP, and `columns` of LANES.
extern "C" void multiply(const float* left, const float* right, float* out, long rows, long columns, long depth) {
  for (long i = 0; i < rows * columns; i++) out[i] = 0;
  for (long start = 0; start < depth; start += DEPTH_STEP)
    for (long i = 0; i < rows; i++) {
      const float* a = left + i * depth + start;
      const float* b = right + start * columns;
#pragma omp simd simdlen(LANES)
      for (long j = 0; j < columns; j++) {
        float total = out[i * columns + j], rounded_sum = total;
        int exponent = get_bits(total) & 0x7f800000;
#pragma GCC unroll 16
        for (int k = 0; k < DEPTH_STEP; k++) {
          float product = a[k] * b[k * columns + j];
          int product_exponent = get_bits(product) & 0x7f800000;
          exponent = product_exponent > exponent ? product_exponent : exponent;
          rounded_sum += product;
        }
        float ulp = from_bits(exponent | (exponent ? 0 : get_bits(1.0f))) * 0x1p-23f, inverse_ulp = 1 / ulp;
        int sum = (int)(total * inverse_ulp);  // the conversion truncates toward zero
#pragma GCC unroll 16
        for (int k = 0; k < DEPTH_STEP; k++) sum += (int)(a[k] * b[k * columns + j] * inverse_ulp);
        float nearest = sum;
        float truncated = from_bits(get_bits(nearest) - (abs((int)nearest) > abs(sum)));
        out[i * columns + j] = exponent == 0x7f800000 ? rounded_sum : truncated * ulp;
      }
    }
}
