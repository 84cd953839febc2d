/* trip PROGRAM ARG...: runs a host, and trips up the processes that it starts as they change files.
 *
 * While the file `fuse` is not empty, each such system call takes a byte off it, and the process that takes the
 * last is killed with SIGKILL. While the file `hold` exists, a thread that is about to rename stands still, and
 * `held` is written in that file. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define STOP_AT(call) BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_TRACE | call)

/* Stopping at every call would make each cell slow to build. */
static int stop_at_changes(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        STOP_AT(SYS_renameat2), STOP_AT(SYS_linkat), STOP_AT(SYS_unlinkat),
        STOP_AT(SYS_fchmod), STOP_AT(SYS_pwrite64), STOP_AT(SYS_ftruncate),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

static int burns_out(void) {
    struct stat fuse;
    return stat("fuse", &fuse) == 0 && fuse.st_size > 0 && truncate("fuse", fuse.st_size - 1) == 0 && fuse.st_size == 1;
}

static int holds(void) {
    int hold = open("hold", O_WRONLY);
    return hold >= 0 && write(hold, "held", 4) == 4 && close(hold) == 0;
}

int main(int argc, char **argv) {
    int status;
    pid_t held = 0, host = argc > 1 ? fork() : -1;
    if (host == 0) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0) == 0 && stop_at_changes() == 0) execvp(argv[1], argv + 1);
        _exit(1);
    }
    if (host < 0 || waitpid(host, &status, 0) < 0 || !WIFSTOPPED(status)) return 1;
    long children = PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC;
    ptrace(PTRACE_SETOPTIONS, host, 0, children | PTRACE_O_TRACESECCOMP | PTRACE_O_EXITKILL);
    ptrace(PTRACE_CONT, host, 0, 0);
    for (pid_t thread; (thread = waitpid(-1, &status, held ? __WALL | WNOHANG : __WALL)) >= 0;) {
        if (held && access("hold", F_OK) != 0) ptrace(PTRACE_CONT, held, 0, 0), held = 0;
        if (thread == 0) usleep(1000);
        if (thread == 0 || !WIFSTOPPED(status)) continue;
        long signal = WSTOPSIG(status), call = 0;
        int is_host = syscall(SYS_tgkill, host, thread, 0) == 0;
        if (status >> 16 == PTRACE_EVENT_SECCOMP && !is_host) ptrace(PTRACE_GETEVENTMSG, thread, 0, &call);
        if (call && burns_out()) kill(thread, SIGKILL);
        else if (call == SYS_renameat2 && !held && holds()) held = thread;
        else ptrace(PTRACE_CONT, thread, 0, signal == SIGTRAP || signal == SIGSTOP ? 0 : signal);
    }
    return 0;
}
