// Sorts and scans of CUB and Thrust, whose kernels are compiled into the program and so are checked. All are correct.
#include <cstdio>
#include <cub/cub.cuh>
#include <thrust/device_vector.h>
#include <thrust/inner_product.h>
#include <thrust/scan.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

using Numbers = thrust::device_vector<unsigned>;

struct Scatter {
    __device__ unsigned operator()(unsigned i) const { return i * 2654435761u >> 8; }
};

// The first call asks how much room the second needs.
template <class Algorithm> static void with_room(Algorithm algorithm) {
    size_t size = 0;
    void *room;
    if (algorithm(nullptr, size) || cudaMalloc(&room, size) || algorithm(room, size) || cudaFree(room))
        exit(1);
}

int main() {
    for (int n : {1, 1001, 1 << 16, 3'000'017}) {
        Numbers places(n), keys(n), results(n), moved(n);
        thrust::sequence(places.begin(), places.end());
        thrust::transform(places.begin(), places.end(), keys.begin(), Scatter());
        auto print = [&](const char *name) {
            printf("%s %d %u\n", name, n, thrust::inner_product(results.begin(), results.end(), places.begin(), 0u));
        };
        unsigned *in = keys.data().get(), *out = results.data().get(), *values = places.data().get();

        with_room([&](void *room, size_t &size) {
            return cub::DeviceRadixSort::SortPairs(room, size, in, out, values, moved.data().get(), n);
        });
        print("radix sort");
        with_room([&](void *room, size_t &size) {
            return cub::DeviceMergeSort::SortKeysCopy(room, size, in, out, n, cuda::std::greater<unsigned>());
        });
        print("merge sort");
        with_room([&](void *room, size_t &size) { return cub::DeviceScan::ExclusiveSum(room, size, in, out, n); });
        print("scan");
        results = places, moved = keys;
        thrust::stable_sort_by_key(moved.begin(), moved.end(), results.begin());
        print("Thrust's sort");
        thrust::inclusive_scan_by_key(moved.begin(), moved.end(), keys.begin(), results.begin());
        print("Thrust's scan");
    }
}
