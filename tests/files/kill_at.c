/* kill_at N PROGRAM ARG...: runs a program, and kills it with SIGKILL as one of its threads enters the Nth
 * system call that changes a file or sends a reply. With N = 0 it only shows that tracing works here.
 *
 * With N = -1 it kills nothing. At each such call it writes a byte to the FIFO `stopped`, `s` for a reply, and waits
 * for one from `go`. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* The start of struct ptrace_syscall_info, which not every libc declares. */
struct call { unsigned char op; unsigned arch; unsigned long long ip, sp, number; };
enum { GET_SYSCALL_INFO = 0x420e, ENTRY = 1 };

static int counts(unsigned long long number) {
    switch (number) {
#ifdef SYS_renameat
    case SYS_renameat:
#endif
    case SYS_renameat2: case SYS_linkat: case SYS_unlinkat: case SYS_mkdirat: case SYS_symlinkat:
    case SYS_fchmod: case SYS_pwrite64: case SYS_ftruncate: case SYS_sendmsg: case SYS_sendto:
        return 1;
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    long left = atol(argv[1]);
    int status;
    pid_t program = fork();
    if (program == 0) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0) == 0) execvp(argv[2], argv + 2);
        _exit(1);
    }
    close(3);
    int stopped = left < 0 ? open("stopped", O_WRONLY) : -1, go = left < 0 ? open("go", O_RDONLY) : -1;
    if (waitpid(program, &status, 0) < 0 || !WIFSTOPPED(status)) return 1;
    ptrace(PTRACE_SETOPTIONS, program, 0, PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_EXITKILL);
    ptrace(PTRACE_SYSCALL, program, 0, 0);
    for (pid_t thread; (thread = waitpid(-1, &status, __WALL)) > 0;) {
        if (!WIFSTOPPED(status)) continue;
        long signal = WSTOPSIG(status);
        struct call call = {0};
        if (signal == (SIGTRAP | 0x80)) ptrace(GET_SYSCALL_INFO, thread, sizeof call, &call);
        if (call.op == ENTRY && counts(call.number) && go >= 0) {
            char byte = call.number == SYS_sendmsg || call.number == SYS_sendto ? 's' : '.';
            if (write(stopped, &byte, 1) != 1 || read(go, &byte, 1) != 1) return 1;
        }
        if (call.op == ENTRY && counts(call.number) && --left == 0) {
            kill(program, SIGKILL);
            continue;
        }
        ptrace(PTRACE_SYSCALL, thread, 0, (signal & 0x7f) == SIGTRAP || signal == SIGSTOP ? 0 : signal);
    }
    return 0;
}
