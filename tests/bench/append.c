/* append BUFFERS: prints the nanoseconds that it takes to append one copy to a regular list,
 * between two of that many live buffers chosen at random. */
#include "gpu.h"
#include <time.h>

enum { SIZE = 4096, BATCH = 64, BATCHES = 500 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* The driver appends quickest for a copy engine, which leaves devsan the least room. */
static ze_command_list_handle_t new_copy_list(void) {
    ze_command_queue_group_properties_t groups[8] = {0};
    uint32_t count = 8;
    OK(zeDeviceGetCommandQueueGroupProperties(device, &count, groups));
    DESC(ze_command_list_desc_t, desc, COMMAND_LIST_DESC);
    while (groups[desc.commandQueueGroupOrdinal].flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE)
        CHECK(++desc.commandQueueGroupOrdinal < count);
    ze_command_list_handle_t list;
    OK(zeCommandListCreate(context, device, &desc, &list));
    return list;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    int count = atoi(argv[1]);
    void **buffers = calloc(count, sizeof *buffers);
    gpu_init();
    for (int i = 0; i < count; i++)
        CHECK((buffers[i] = gpu_alloc(SIZE)));

    ze_command_list_handle_t list = new_copy_list();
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
