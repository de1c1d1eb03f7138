/* Chooses the code that this CPU runs best. The runtime itself uses only what every CPU of its family has. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* FW_AVX2 and FW_AVX512F stand for all of `AVX2` and `AVX512` in llvm/target.py. */
static unsigned cpu_features(void) {
  const unsigned saves_ymm = 0x06, saves_zmm = 0xE6;
  unsigned subleaves, a, b, c, d, saved, features = FW_AVX2;
  unsigned older = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_AVX | bit_FMA | bit_F16C;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, older | bit_OSXSAVE)) return 0;
  /* The system, too, must know the registers, or it would not keep them from one thread to the next. */
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has_all(saved, saves_ymm) || !__get_cpuid_count(7, 0, &subleaves, &b, &c, &d)) return 0;
  if (!has_all(b, bit_AVX2 | bit_BMI | bit_BMI2)) return 0;
  if (has_all(saved, saves_zmm) && has_all(b, bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ))
    features |= FW_AVX512F | (c & bit_AVX512VNNI ? FW_AVX512VNNI : 0);
  if (subleaves && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI) features |= FW_AVXVNNI;
  return features;
}

#elif defined(__APPLE__)
#include <sys/sysctl.h>

static bool has(const char *name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

static unsigned cpu_features(void) {
  return FW_NEON | (has("hw.optional.arm.FEAT_DotProd") ? FW_DOTPROD : 0) |
         (has("hw.optional.arm.FEAT_I8MM") ? FW_I8MM : 0);
}

#else
#include <asm/hwcap.h>
#include <sys/auxv.h>

static unsigned cpu_features(void) {
  unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  return (first & HWCAP_ASIMD ? FW_NEON : 0) | (first & HWCAP_ASIMDDP ? FW_DOTPROD : 0) |
         (second & HWCAP2_I8MM ? FW_I8MM : 0);
}

#endif

/* FUSEWRIGHT_TARGET is heeded if it names a variant that can run here, since it may be meant for another program. */
fw_status fw_choose_variant(const fw_variant **variant) {
  const fw_program *program = &fw_the_program;
  const char *wanted = getenv("FUSEWRIGHT_TARGET");
  unsigned features = cpu_features();
  *variant = NULL;
  for (const fw_variant *each = program->variants; each < program->variants + program->variant_count; each++) {
    bool is_better = !*variant || (wanted && !strcmp(wanted, each->name));
    if (is_better && !(each->features & ~features) && (!each->passes_trial || each->passes_trial())) *variant = each;
  }
  if (*variant) return FW_OK;
  return fw_fail(FW_UNSUPPORTED_CPU, "this library needs a CPU with %s, which this one lacks", program->least_cpu);
}
