// Keeps the threads that its arguments name from running, as a deadlock would, until they or this program end.
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

int main(int count, char **threads) {
    int held = 0;
    for (int n = 1; n < count; n++) {
        pid_t thread = atoi(threads[n]);
        held += !ptrace(PTRACE_SEIZE, thread, 0, 0) && !ptrace(PTRACE_INTERRUPT, thread, 0, 0) &&
                waitpid(thread, NULL, __WALL) == thread;
    }
    printf("%d\n", held);
    fflush(stdout);
    while (waitpid(-1, NULL, __WALL) > 0) {}
}
