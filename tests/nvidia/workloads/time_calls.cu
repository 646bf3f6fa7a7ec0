// A worker for benchmarks.py: single calls of the CUDA runtime.
#include <chrono>
#include <iostream>
#include <string>

__global__ void touch(float *dst, const float *src, int n) {
    if (threadIdx.x < n)
        dst[threadIdx.x] = src[threadIdx.x];
}

template <class Work> static double seconds_each(int count, Work work) {
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < count; i++)
        work();
    if (cudaDeviceSynchronize() || cudaGetLastError())
        exit(1);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

static double allocate_and_free(int count, size_t size) {
    return seconds_each(count, [=] {
        void *buffer;
        cudaMalloc(&buffer, size);
        cudaFree(buffer);
    });
}

int main() {
    float *dst, *src;
    cudaMalloc(&dst, 1024);
    cudaMalloc(&src, 1024);
    auto launch = [=] { touch<<<1, 32>>>(dst, src, 32); };
    std::cout << seconds_each(100, launch) << std::endl;
    for (std::string work; std::cin >> work;) {
        if (work == "launch")
            std::cout << seconds_each(10000, launch);
        else if (work == "first-1000-allocations-1KB")
            std::cout << allocate_and_free(1000, 1024);
        else if (work == "allocate-1KB")
            std::cout << allocate_and_free(20000, 1024);
        else
            std::cout << allocate_and_free(300, 8 << 20);
        std::cout << std::endl;
    }
    return cudaFree(dst) || cudaFree(src);
}
