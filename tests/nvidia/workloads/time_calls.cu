// A worker for benchmarks.py: single calls of the CUDA runtime.
#include <chrono>
#include <iostream>
#include <string>

__global__ void touch(float *dst, const float *src, int n) {
    if (threadIdx.x < n)
        dst[threadIdx.x] = src[threadIdx.x];
}

__global__ void scale(float *dst, const float *src) {
    size_t i = blockIdx.x * blockDim.x + threadIdx.x;
    dst[i] = 2 * src[i];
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

// Kernels that are bound by memory, each with 16 MB of its own, so that address translation counts.
static double kernels() {
    enum { BUFFERS = 32, FLOATS = 4'000'000 };
    float *buffers[BUFFERS];
    for (auto &buffer : buffers)
        cudaMalloc(&buffer, FLOATS * sizeof(float));
    int turn = 0;
    double seconds = seconds_each(500, [&] {
        turn = (turn + 2) % BUFFERS;
        scale<<<FLOATS / 256, 256>>>(buffers[turn], buffers[turn + 1]);
    });
    for (auto buffer : buffers)
        cudaFree(buffer);
    return seconds;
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
        if (work == "kernel")
            std::cout << kernels();
        else if (work.find("free") == std::string::npos)
            std::cout << seconds_each(is_first ? 1000 : 5000, launch);
        else if (work.find("8MB") == std::string::npos)
            std::cout << allocate_launch_free(is_first ? 1000 : 3000, 1024);
        else
            std::cout << allocate_launch_free(200, 8 << 20);
        std::cout << std::endl;
    }
    return cudaFree(dst) || cudaFree(src);
}
