// A copy of this program named NAME runs NAME.aarch64 under qemu. So the tests can start Python and
// their own programs as usual, without the kernel being set up for foreign ones.
//
// EMULATOR is qemu's path and options, as a list of strings. Link this statically, since the
// libraries in LD_PRELOAD are not for this processor.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier): it makes glibc declare asprintf

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int count, char** given) {
  char* const emulator[] = {EMULATOR};
  char* const self = realpath("/proc/self/exe", NULL);
  const size_t most = sizeof emulator / sizeof *emulator + count + 5;
  char** const arguments = calloc(most, sizeof *arguments);
  if (!self || !arguments) return 127;

  memcpy(arguments, emulator, sizeof emulator);
  char** next = arguments + sizeof emulator / sizeof *emulator;
  const char* const preload = getenv("LD_PRELOAD");
  if (preload) {
    *next++ = "-E";
    if (asprintf(next++, "LD_PRELOAD=%s", preload) < 0) return 127;
    unsetenv("LD_PRELOAD");
  }
  // The program keeps our name, which Python takes for sys.executable.
  *next++ = "-0";
  *next++ = given[0];
  if (asprintf(next++, "%s.aarch64", self) < 0) return 127;
  memcpy(next, given + 1, (count - 1) * sizeof *given);
  execv(arguments[0], arguments);
  perror(arguments[0]);
  return 127;
}
