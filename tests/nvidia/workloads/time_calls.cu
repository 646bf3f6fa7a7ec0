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

// The launch has the redzones written, and the free has them read.
static double allocate_launch_free(int count, size_t size) {
    return seconds_each(count, [=] {
        float *buffer;
        cudaMalloc(&buffer, size);
        touch<<<1, 32>>>(buffer, buffer, 32);
        cudaFree(buffer);
    });
}

int main() {
    float *dst, *src;
    cudaMalloc(&dst, 1024);
    cudaMalloc(&src, 1024);
    auto launch = [=] { touch<<<1, 32>>>(dst, src, 32); };
    // This loads the kernel.
    std::cout << seconds_each(1, launch) << std::endl;
    for (std::string work; std::cin >> work;) {
        bool is_first = work.rfind("first-1000-", 0) == 0;
        if (work.find("free") == std::string::npos)
            std::cout << seconds_each(is_first ? 1000 : 5000, launch);
        else if (work.find("8MB") == std::string::npos)
            std::cout << allocate_launch_free(is_first ? 1000 : 3000, 1024);
        else
            std::cout << allocate_launch_free(200, 8 << 20);
        std::cout << std::endl;
    }
    return cudaFree(dst) || cudaFree(src);
}
