// A program on the static CUDA runtime. Its argument plants a bug, unless it is "correct".
#include <cstdio>
#include <string>

__global__ void fill_with_ones(float *values, int count) {
    if (threadIdx.x < count)
        values[threadIdx.x] = 1;
}

// Its destructor runs after the runtime has unloaded, which then refuses the free.
static struct Global {
    void *buffer;
    ~Global() { cudaFree(buffer); }
} global;

int main(int, char **argv) {
    std::string bug = argv[1];
    float *values, *newer = nullptr, host[100];
    cudaMalloc(&values, sizeof host);
    fill_with_ones<<<1, 128>>>(bug == "fault" ? nullptr : values, bug == "overflow" ? 101 : 100);
    if (cudaMemcpy(host, values, sizeof host, cudaMemcpyDeviceToHost) == cudaSuccess)
        printf("%g\n", host[99]);
    if (bug == "reset")
        cudaDeviceReset();
    if (bug != "leak")
        cudaFree(values);

    cudaMalloc(&newer, sizeof host);
    if (bug == "stale-argument")
        fill_with_ones<<<1, 128>>>(values, 100);
    if (bug == "stale-free")
        cudaFree(values);
    if (bug == "late-free")
        global.buffer = newer;
    else
        cudaFree(newer);
}
