// Preloaded, this gives a program a bad disk. In $DISK, a file `full` makes each pwrite fail, and a file `slow` holds
// each fsync, which then leaves a file `syncing`.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int switches;

__attribute__((constructor)) static void open_the_directory(void) {
    switches = open(getenv("DISK"), O_PATH | O_CLOEXEC);
}

static int is_on(const char *name) { return faccessat(switches, name, F_OK, 0) == 0; }

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    if (!is_on("full")) return syscall(SYS_pwrite64, file, data, size, offset);
    errno = ENOSPC;
    return -1;
}

ssize_t pwrite(int file, const void *data, size_t size, off_t offset) { return pwrite64(file, data, size, offset); }

int fsync(int file) {
    if (is_on("slow")) close(openat(switches, "syncing", O_CREAT | O_WRONLY, 0600));
    while (is_on("slow")) usleep(1000);
    return syscall(SYS_fsync, file);
}

int fdatasync(int file) { return fsync(file); }
