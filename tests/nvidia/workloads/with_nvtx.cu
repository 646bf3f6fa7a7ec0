// An arena that announces itself through NVTX. With `stale`, a kernel is given a region after a reset.
#include <cstdio>
#include <cstring>
#include <nvtx3/nvToolsExtMem.h>

__global__ void set_first(char *bytes) { *bytes = 1; }

int main(int, char **argv) {
    char *arena;
    cudaMalloc(&arena, 4096);
    nvtxMemVirtualRangeDesc_t whole = {4096, arena}, part = {100, arena + 256};
    nvtxMemHeapDesc_t heap = {NVTX_EXT_COMPATID_MEM, sizeof heap, 0, NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR,
                              NVTX_MEM_TYPE_VIRTUAL_ADDRESS, sizeof whole, &whole};
    nvtxMemHeapHandle_t handle = nvtxMemHeapRegister(nullptr, &heap);
    nvtxMemRegionsRegisterBatch_t regions = {NVTX_EXT_COMPATID_MEM, sizeof regions, NVTX_MEM_TYPE_VIRTUAL_ADDRESS,
                                             handle, 1, sizeof part, &part};
    nvtxMemRegionsRegister(nullptr, &regions);
    if (strcmp(argv[1], "stale") == 0)
        nvtxMemHeapReset(nullptr, handle);
    set_first<<<1, 1>>>(arena + 256);
    nvtxMemHeapUnregister(nullptr, handle);
    printf("%d\n", cudaFree(arena));
}
