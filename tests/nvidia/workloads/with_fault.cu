// One thread of one of three launches fails, and the program prints what its wait returns.
//
// Usage: with_fault read|wild|misaligned|assert|trap|none device|stream|event|copy|query|free
#include <assert.h>
#include <stdio.h>
#include <string>

enum How { READ, WILD, MISALIGNED, ASSERT, TRAP, NONE };

__device__ __forceinline__ int fetch(const int *words, long index) {
    return words[index]; // inlined
}

__global__ void fail(int *words, How how, long count) {
    if (blockIdx.x != 3 || threadIdx.x != 37)
        return;
    if (how == READ || how == WILD)
        words[0] = fetch(words, how == READ ? count : count << 32); // caller
    if (how == MISALIGNED)
        *(volatile int *)((char *)words + 1) = 1;
    assert(how != ASSERT);
    if (how == TRAP)
        __trap();
}

static cudaError_t wait_by(const std::string &call, int *words, cudaEvent_t event) {
    int word;
    if (call == "stream")
        return cudaStreamSynchronize(0);
    if (call == "event")
        return cudaEventSynchronize(event);
    if (call == "copy")
        return cudaMemcpy(&word, words, sizeof word, cudaMemcpyDeviceToHost);
    if (call == "free")
        return cudaFree(words);
    if (call != "query")
        return cudaDeviceSynchronize();
    cudaError_t status;
    while ((status = cudaStreamQuery(0)) == cudaErrorNotReady) {
    }
    return status;
}

int main(int, char **argv) {
    const std::string names[] = {"read", "wild", "misaligned", "assert", "trap", "none"};
    int how = 0, *roomy, *tight;
    while (names[how] != argv[1])
        how++;
    cudaEvent_t event;
    cudaEventCreate(&event);
    cudaMalloc(&roomy, 2048);
    cudaMalloc(&tight, 1024);
    fail<<<8, 64>>>(roomy, NONE, 256);
    fail<<<8, 64>>>(tight, (How)how, 256);
    fail<<<8, 64>>>(roomy, NONE, 256);
    cudaEventRecord(event);
    printf("%d\n", wait_by(argv[2], roomy, event));
}
