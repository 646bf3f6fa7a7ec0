/* append BUFFERS: prints the nanoseconds that it takes to append one copy to a regular list,
 * between two of that many live buffers chosen at random. */
#include "gpu.h"
#include <time.h>

enum { SIZE = 4096, BATCH = 500, BATCHES = 120 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    int count = atoi(argv[1]);
    void **buffers = calloc(count, sizeof *buffers);
    gpu_init();
    for (int i = 0; i < count; i++)
        CHECK((buffers[i] = gpu_alloc(SIZE)));

    ze_command_list_handle_t list = new_list();
    double times[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        void *to[BATCH], *from[BATCH];
        for (int i = 0; i < BATCH; i++) {
            int first = rand() % count;
            to[i] = buffers[first];
            from[i] = buffers[(first + 1 + rand() % (count - 1)) % count];
        }
        double start = now();
        for (int i = 0; i < BATCH; i++)
            OK(zeCommandListAppendMemoryCopy(list, to[i], from[i], SIZE, NULL, 0, NULL));
        times[batch] = (now() - start) / BATCH;
        OK(zeCommandListReset(list));
    }
    /* Low enough to leave out the batches that were interrupted. */
    qsort(times, BATCHES, sizeof *times, ascending);
    printf("%f\n", times[BATCHES / 10]);
    fflush(stdout);
    _Exit(0);
}
