/* grow WHAT COUNT: prints the processor seconds that this thread takes for COUNT of one thing, all
 * of which are pending or live at once. */
#include "gpu.h"
#include <time.h>

#define EACH for (int i = 0; i < count; i++)

static char *to, *from;

#ifdef GPU_API_ZE
/* One list of copies. Each may have an event that the host waits for, or be matched by a free. */
static void run_list(int count, int with_events, int with_frees) {
    ze_command_list_handle_t list = new_list();
    ze_command_queue_handle_t queue = new_command_queue();
    ze_event_handle_t *events = calloc(count, sizeof *events);
    ze_event_pool_handle_t pool;
    EACH {
        events[i] = with_events ? new_event(&pool) : NULL;
        OK(zeCommandListAppendMemoryCopy(list, to, from, 8, events[i], 0, NULL));
    }
    OK(zeCommandListClose(list) || zeCommandQueueExecuteCommandLists(queue, 1, &list, NULL));
    EACH {
        OK(with_events && zeEventHostSynchronize(events[i], UINT64_MAX));
        OK(with_frees && gpu_free(gpu_alloc(64)));
    }
    OK(zeCommandQueueSynchronize(queue, UINT64_MAX));
}

static void grow(const char *what, int count) {
    if (strcmp(what, "contexts"))
        return run_list(count, !strcmp(what, "events"), !strcmp(what, "frees"));
    ze_context_handle_t *contexts = calloc(count, sizeof *contexts);
    for (int round = 0; round < 10; round++)
        EACH {
            context = contexts[i] = round ? contexts[i] : new_context();
            OK(gpu_free(gpu_alloc_host(64)));
        }
    EACH OK(zeContextDestroy(contexts[i]));
}
#else
/* Every stream has copies that nobody waits for, while one event is waited for again and again. */
static void grow(const char *streams, int count) {
    CUstream stream;
    CUevent event;
    OK(strcmp(streams, "streams") || cuEventCreate(&event, 0));
    EACH {
        OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        for (int copy = 0; copy < 200; copy++)
            OK(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, 8, stream));
    }
    EACH for (int wait = 0; wait < 20; wait++) OK(cuEventRecord(event, stream) || cuEventSynchronize(event));
}
#endif

int main(int argc, char **argv) {
    CHECK(argc == 3);
    gpu_init();
    CHECK((to = gpu_alloc(64)) && (from = gpu_alloc(64)));
    struct timespec start, end;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    grow(argv[1], atoi(argv[2]));
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
    printf("%f\n", end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9);
    fflush(stdout);
    _Exit(0);
}
