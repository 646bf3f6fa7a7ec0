// A kernel writes so far past its buffer that it lands beyond the redzone.
#include "cuda_extras.h"

int main(void) {
    gpu_init();
    gpu_queue *queue = gpu_queue_create();
    char *buffer = gpu_alloc(1000);
    gpu_launch(queue, GPU_KERNEL_FILL, buffer + BUG(100000, 0), NULL, 4); //~ buffer-overflow
    gpu_free(buffer);
}
