/* What this processor can do, and how many cores this process may use. The tables of features are
   hardware.py's, given as macros when this file is compiled. */
#include "loader.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
const char TRIPLE[] = "x86_64-linux-gnu";

enum { ECX = 2, OSXSAVE = 27 };

static const struct {
  const char* name;
  unsigned leaf, subleaf, word, bit, registers;
} FEATURES[] = {X86_FEATURES};

static bool announces(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]) && words[word] >> bit & 1;
}

bool has_feature(const char* name) {
  unsigned saved = 0;
  if (announces(1, 0, ECX, OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  for (size_t at = 0; at < sizeof FEATURES / sizeof *FEATURES; at++) {
    if (strcmp(FEATURES[at].name, name)) continue;
    return !(FEATURES[at].registers & ~saved) &&
           announces(FEATURES[at].leaf, FEATURES[at].subleaf, FEATURES[at].word, FEATURES[at].bit);
  }
  return false;
}
#else
#include <sys/auxv.h>
const char TRIPLE[] = "aarch64-linux-gnu";

static const struct {
  const char* name;
  unsigned bit;
} FEATURES[] = {ARM_FEATURES};

bool has_feature(const char* name) {
  for (size_t at = 0; at < sizeof FEATURES / sizeof *FEATURES; at++) {
    if (!strcmp(FEATURES[at].name, name)) return getauxval(AT_HWCAP) >> FEATURES[at].bit & 1;
  }
  return false;
}
#endif

/* The count of numbers that a control group's file starts with, up to two. */
static int read_numbers(const char* hierarchy, const char* group, const char* name, long* first, long* second) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "/sys/fs/cgroup%s%s/%s", hierarchy, group, name);
  FILE* file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return count;
}

static long quota_of(const char* group, bool version_1) {
  long quota, period, none;
  bool found = version_1 ? read_numbers("/cpu", group, "cpu.cfs_quota_us", &quota, &none) == 1 &&
                               read_numbers("/cpu", group, "cpu.cfs_period_us", &period, &none) == 1
                         : read_numbers("", group, "cpu.max", &quota, &period) == 2;
  return found && quota > 0 && period > 0 ? quota / period : LONG_MAX;
}

static bool names_cpu(char* controllers) {
  for (char* name; (name = strsep(&controllers, ","));) {
    if (!strcmp(name, "cpu")) return true;
  }
  return false;
}

int usable_cores(void) {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  FILE* groups = fopen("/proc/self/cgroup", "re");
  for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
    char* group = line;
    line[strcspn(line, "\n")] = 0;
    strsep(&group, ":");
    char* controllers = strsep(&group, ":");
    if (!group || (*controllers && !names_cpu(controllers))) continue;
    for (char* end = group + strlen(group); end; end = strrchr(group, '/')) { /* the group, then each one above it */
      *end = 0;
      long quota = quota_of(group, *controllers);
      if (quota < cores) cores = quota;
    }
  }
  if (groups) fclose(groups);
  return cores < 1 ? 1 : cores > MOST_THREADS ? MOST_THREADS : (int)cores;
}
