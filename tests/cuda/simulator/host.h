// The part of CUDA and CuPy that the generated kernels use, for a CPU.
//
// Blocks run sequentially, and threads are coroutines that yield at each barrier. The result is a
// shared library that works on the caller's memory, and that counts the bytes accessed through each
// pointer argument. With SANITIZED, it is a program that reads its memory from a file.
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <tuple>

#define __global__
#define __device__
#define CUDART_INF ((double)INFINITY)
#define CUDART_INF_F INFINITY
namespace STD = std;

struct dim3 { unsigned x; };
dim3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T _floor_divide(T x, T y) { return y ? x / y - (x % y && (x < 0) != (y < 0)) : 0; }

// Relaxed, because a CUDA atomic orders no other access.
int atomicMax(int* address, int value) {
  int old = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  return old;
}
unsigned long long atomicAdd(unsigned long long* address, unsigned long long value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

_Float16 __float2half_rn(float value) { return value; }
float __half2float(_Float16 value) { return value; }
unsigned short __half_as_ushort(_Float16 value) { return __builtin_bit_cast(unsigned short, value); }
_Float16 __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

long long* accessed_bytes;  // by argument index
template <class T, int, bool, bool> struct CArray {
  T* data;
  int argument_index;
  T& operator[](ptrdiff_t i) const {
#ifndef __SANITIZE_THREAD__
    accessed_bytes[argument_index] += sizeof(T);
#endif
    return data[i];
  }
};

// Defined after the kernel. Shared memory is filled with NaN before each block.
void fill_shared_memory();
void call_kernel(const long long* arguments);
const long long* kernel_arguments;

// To the thread sanitizer each coroutine is a thread, which only barriers order after the others.
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define TSAN(statement) statement
#else
#define TSAN(statement)
#endif
#define SCHEDULER __attribute__((noinline, no_sanitize("thread", "address")))

// Each coroutine is started once with ucontext, and then reused for every block of every launch.
// Later switches use the builtin setjmp, because swapcontext makes a system call.
struct Thread {
  void *state[5], *fiber;
  bool is_started, is_finished;
  unsigned block_phase, warp_phase;
} threads[1024], scheduler;
char stacks[1024][1 << 16];

// Two barriers alternate. With a single one, a thread that is still leaving it would be ordered
// after everything that an earlier thread did before arriving at it again.
long block_barriers[2], warp_barriers[32][2], block_start, block_end;

SCHEDULER void switch_to(Thread& thread) {
  TSAN(__tsan_switch_to_fiber(thread.fiber, __tsan_switch_to_fiber_no_sync));
  __builtin_longjmp(thread.state, 1);
}

SCHEDULER void wait_at(long* arrival, long* departure) {
  TSAN(__tsan_release(arrival));
  if (!__builtin_setjmp(threads[threadIdx.x].state)) switch_to(scheduler);
  TSAN(__tsan_acquire(departure));
}

SCHEDULER void __syncthreads() {
  long* barrier = &block_barriers[threads[threadIdx.x].block_phase++ % 2];
  wait_at(barrier, barrier);
}

SCHEDULER void __syncwarp() {
  long* barrier = &warp_barriers[threadIdx.x / 32][threads[threadIdx.x].warp_phase++ % 2];
  wait_at(barrier, barrier);
}

SCHEDULER void run_thread() {
  TSAN(__tsan_switch_to_fiber(threads[threadIdx.x].fiber, __tsan_switch_to_fiber_no_sync));
  TSAN(__tsan_acquire(&block_start));
  while (true) {
    call_kernel(kernel_arguments);
    threads[threadIdx.x].is_finished = true;
    wait_at(&block_end, &block_start);
  }
}

SCHEDULER void resume_thread() {
  Thread& thread = threads[threadIdx.x];
  if (__builtin_setjmp(scheduler.state)) return;
  if (thread.is_started) switch_to(thread);
  thread.is_started = true;
  TSAN(thread.fiber = __tsan_create_fiber(0));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

extern "C" SCHEDULER void launch(long long grid_size, long long block_size, const long long* arguments, long long* counters) {
  gridDim.x = grid_size, blockDim.x = block_size, kernel_arguments = arguments, accessed_bytes = counters;
  TSAN(scheduler.fiber = __tsan_get_current_fiber());
#ifdef FLUSH_SUBNORMALS  // as CuPy compiles float32 code
  unsigned saved_mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(saved_mode | 0x8040);
#endif
  for (blockIdx.x = 0; blockIdx.x < grid_size; blockIdx.x++) {
    fill_shared_memory();
    TSAN(__tsan_release(&block_start));
    for (int t = 0; t < block_size; t++) threads[t].is_finished = threads[t].block_phase = threads[t].warp_phase = 0;
    for (bool is_running = true; is_running;) {
      is_running = false;
      for (threadIdx.x = 0; threadIdx.x < block_size; threadIdx.x++)
        if (!threads[threadIdx.x].is_finished) resume_thread(), is_running = true;
    }
    TSAN(__tsan_acquire(&block_end));
  }
#ifdef FLUSH_SUBNORMALS
  __builtin_ia32_ldmxcsr(saved_mode);
#endif
}

#ifdef SANITIZED
// The file holds the grid size, the block size, and the counts of buffers and arguments; the size of
// each buffer; each argument as (buffer or -1, offset or value); and the buffers, which are updated.
int main(int, char** argv) {
  FILE* file = fopen(argv[1], "r+b");
  auto read_next = [&] { long long value; if (fread(&value, 8, 1, file) != 1) abort(); return value; };
  long long grid_size = read_next(), block_size = read_next(), buffer_count = read_next(), argument_count = read_next();
  long long sizes[32], arguments[32], counters[32] = {};
  char* buffers[32];
  for (int i = 0; i < buffer_count; i++) buffers[i] = (char*)malloc(sizes[i] = read_next());
  for (int i = 0; i < argument_count; i++) {
    long long buffer = read_next();
    arguments[i] = read_next() + (buffer < 0 ? 0 : (long long)buffers[buffer]);
  }
  long start = ftell(file);
  for (int i = 0; i < buffer_count; i++) if (fread(buffers[i], sizes[i], 1, file) != 1) abort();
  launch(grid_size, block_size, arguments, counters);
  fseek(file, start, SEEK_SET);
  for (int i = 0; i < buffer_count; i++) fwrite(buffers[i], sizes[i], 1, file);
  _Exit(fclose(file));
}
#endif
