// A kernel writes past a variable of its module, which cannot be padded.
#include "cuda_extras.h"

int main(void) {
    gpu_init();
    CUdeviceptr table;
    size_t size;
    gpu_queue *queue = gpu_queue_create();
    OK(GPU(cuModuleGetGlobal)(&table, &size, module, "table"));
    gpu_launch(queue, GPU_KERNEL_FILL, (void *)table, NULL, size + BUG(1, 0)); //~ buffer-overflow
    gpu_queue_wait(queue);
}
