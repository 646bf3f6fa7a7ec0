/* memory LIVE PAIRS: prints the bytes of heap that LIVE more buffers take, then those in use after
 * a tenth of PAIRS allocate-and-free pairs and after all of them, and the nanoseconds of a pair. */
#include "gpu.h"
#include <malloc.h>
#include <time.h>

static long heap(void) {
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    long live = atol(argv[1]), pairs = atol(argv[2]), early = 0;
    gpu_init();
    CHECK(gpu_alloc(1024));

    long before = heap();
    for (long i = 0; i < live; i++)
        CHECK(gpu_alloc(1024));
    long taken = heap() - before;

    clock_t start = clock();
    for (long i = 0; i < pairs; i++) {
        OK(gpu_free(gpu_alloc(1024)));
        if (i == pairs / 10)
            early = heap();
    }
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    printf("%ld %ld %ld %f\n", taken, early, heap(), pairs ? seconds * 1e9 / pairs : 0);
    fflush(stdout);
    _Exit(0);
}
