// A kernel reads past its source, which leaves no trace in a redzone.
#include "cuda_extras.h"

int main(void) {
    gpu_init();
    gpu_queue *queue = gpu_queue_create();
    void *dst = gpu_alloc(2000), *src = gpu_alloc(1000);
    gpu_launch(queue, GPU_KERNEL_COPY, dst, src, BUG(1001, 1000)); //~ buffer-overflow
    gpu_free(dst);
    gpu_free(src);
}
