/* The C library's part in scenario.rs. */
#define _GNU_SOURCE
#include <execd.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static execd_stream *stream;

/* Gives the error, or NULL. */
static void *perform(void *unused) {
    char *reply;
    execd_status status;
    (void)unused;
    while ((status = execd_next(stream, &reply)) == EXECD_OUTPUT)
        execd_string_free(reply);
    if (status != EXECD_OK)
        return reply;
    execd_string_free(reply);
    return NULL;
}

int main(void) {
    execd_client *host, *opened[2];
    pthread_t thread;
    char line[1024], rest[1024], request[2048], *reply;
    int count = 0, nth;

    if (execd_connect(NULL, false, &host, &reply) != EXECD_OK)
        return 1;
    while (fgets(line, sizeof line, stdin)) {
        execd_string_free(reply);
        const char *answer = "ok";
        if (sscanf(line, "open %[^\n]", rest) == 1) {
            snprintf(request, sizeof request, "{\"open\": {\"directory\": \"%s\"}}", rest);
            if (execd_open(host, request, &opened[count++], &reply) != EXECD_OK)
                answer = reply;
        } else if (sscanf(line, "start %d %[^\n]", &nth, rest) == 2) {
            snprintf(request, sizeof request, "{\"exec\": {\"shell\": \"%s\"}}", rest);
            if (execd_prepare(opened[nth], request, &stream, &reply) != EXECD_OK)
                answer = reply;
            pthread_create(&thread, NULL, perform, NULL);
        } else {
            bool cancels = strcmp(line, "cancel\n") == 0;
            void *error;
            if (cancels)
                execd_cancel(stream);
            pthread_join(thread, &error);
            execd_stream_free(stream);
            reply = error;
            if (error && !cancels)
                answer = reply;
        }
        puts(answer);
        fflush(stdout);
    }
    while (count > 0)
        execd_client_free(opened[--count]);
    execd_client_free(host);
    return 0;
}
