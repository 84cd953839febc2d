// Preloaded, this stops a program's monotonic clock at the milliseconds in the file $CLOCK. At -1 it runs again.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// So far ahead that the kernel, which knows the real time, ends no wait early.
#define AHEAD 1000000000

static const volatile int64_t *milliseconds;

__attribute__((constructor)) static void map_the_file(void) {
    int file = open(getenv("CLOCK"), O_RDONLY);
    milliseconds = mmap(NULL, sizeof *milliseconds, PROT_READ, MAP_SHARED, file, 0);
    close(file);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int failed = syscall(SYS_clock_gettime, clock, time);
    if (failed || clock != CLOCK_MONOTONIC) return failed;
    int64_t now = *milliseconds;
    if (now < 0) {
        time->tv_sec += AHEAD + AHEAD / 10;
    } else {
        *time = (struct timespec){AHEAD + now / 1000, now % 1000 * 1000000};
    }
    return 0;
}
