// What the generated loops call. It includes no header, since parsing those would take longer than
// compiling the rest.

#define INLINE static inline __attribute__((always_inline))
#define KERNEL static __attribute__((noinline))

typedef long long Index;

struct Slot {
  char* start;
  Index row_bytes;  // 0 unless the tensor is a stack, of which each call takes one row
  Index ahead;      // 1 if that is the row after the one that the call names
  Index row_mask;   // 1 if the stack has two rows, which take turns; else all bits

  char* at(int row) const { return start + ((row + ahead) & row_mask) * row_bytes; }
};

template <int BYTES> struct Opaque { char bytes[BYTES]; };  // a dtype that is only copied

template <class T> INLINE T* elements(void* buffer) { return (T*)buffer; }

// As in torch, a NaN wins.
template <class T> INLINE T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }

// ---- exp and tanh, in a form that vectorises. The C library's do not. ----

INLINE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

template <class To, class From> INLINE To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

struct Exponential { float half_power, rest; };  // exp(x) = 2 half_power (1 + rest)

// With x = n log 2 + r, the power is 2^n, and the rest is the Taylor series of exp(r) - 1. The
// power comes doubled `doublings` times, for where it would be too small for a float.
INLINE Exponential split_exponential(float x, unsigned doublings = 0) {
  const float rounder = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the lowest bits
  const float shifted = multiply_add(x, 1.44269504f, rounder), n = shifted - rounder;
  const float r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, x));
  float series = multiply_add(r, 1.f / 5040, 1.f / 720);
  series = multiply_add(series, r, 1.f / 120);
  series = multiply_add(series, r, 1.f / 24);
  series = multiply_add(series, r, 1.f / 6);
  series = multiply_add(series, r, 1.f / 2);
  const unsigned exponent = (bits_as<unsigned>(shifted) + 126 + doublings) << 23;
  return {bits_as<float>(exponent), multiply_add(series * r, r, r)};
}

INLINE float exp_of(float x) {
  const bool is_zero = x < -104.f, is_tiny = x < -80.f;
  const Exponential e = split_exponential(is_zero ? 0.f : x > 89.f ? 89.f : x, is_tiny ? 64 : 0);
  const float undoubled = is_zero ? 0.f : is_tiny ? 0x1p-64f : 1.f;
  return e.half_power * multiply_add(2.f, e.rest, 2.f) * undoubled;
}

INLINE float tanh_of(float x) {
  const float size = __builtin_fabsf(x);
  const Exponential e = split_exponential(size > 10.f ? 20.f : 2 * size);
  const float half_expm1 = multiply_add(e.half_power, e.rest, e.half_power - 0.5f);
  return __builtin_copysignf(half_expm1 / (half_expm1 + 1.f), x);
}

INLINE double exp_of(double x) { return __builtin_exp(x); }
INLINE double tanh_of(double x) { return __builtin_tanh(x); }

// It is set to the function of products.h, which is built once and serves all programs.
extern "C" { void (*product)(void* left, void* right, void* result, const Index* form); }
