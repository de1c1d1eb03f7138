/* Python's arithmetic, for the conditions on sizes that c_formulas.py translates.
 *
 * Where Python would raise, or need more than 64 bits, each function sets `undefined`.
 */
#ifndef FW_FORMULAS_H
#define FW_FORMULAS_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

static inline int64_t fw_add(bool *undefined, int64_t a, int64_t b) { return *undefined |= __builtin_add_overflow(a, b, &a), a; }
static inline int64_t fw_sub(bool *undefined, int64_t a, int64_t b) { return *undefined |= __builtin_sub_overflow(a, b, &a), a; }
static inline int64_t fw_mul(bool *undefined, int64_t a, int64_t b) { return *undefined |= __builtin_mul_overflow(a, b, &a), a; }
static inline int64_t fw_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t fw_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t fw_abs(bool *undefined, int64_t a) { return a < 0 ? fw_sub(undefined, 0, a) : a; }

static inline int64_t fw_floordiv(bool *undefined, int64_t a, int64_t b) {
  if (b == 0 || b == -1) return *undefined |= b == 0, fw_sub(undefined, 0, a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t fw_mod(bool *undefined, int64_t a, int64_t b) {
  if (b == 0 || b == -1) return *undefined |= b == 0, 0;
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

static inline int64_t fw_pow(bool *undefined, int64_t base, int64_t exponent) {
  int64_t power = 1;
  for (*undefined |= exponent < 0; exponent > 0; exponent >>= 1) {
    if (exponent & 1) power = fw_mul(undefined, power, base);
    if (exponent > 1) base = fw_mul(undefined, base, base);
  }
  return power;
}

static inline double fw_finite(bool *undefined, double x) { return *undefined |= !isfinite(x), x; }

static inline double fw_float_mod(bool *undefined, double a, double b) {
  double rest = fw_finite(undefined, fmod(a, b));
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline double fw_float_floordiv(bool *undefined, double a, double b) {
  return round((a - fw_float_mod(undefined, a, b)) / b);
}

/* Towards zero. */
static inline int64_t fw_to_int(bool *undefined, double x) { return fabs(x) < 0x1p63 ? (int64_t)x : (*undefined = true, 0); }

/* Ends a condition, which does not hold if it has no value. */
static inline bool fw_holds(bool *undefined, bool value) {
  value &= !*undefined;
  return *undefined = false, value;
}

#endif
