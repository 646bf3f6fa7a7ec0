#include <sycl/sycl.hpp>

int main() {
    sycl::queue queue;
    float *values = sycl::malloc_device<float>(250, queue);
    queue.parallel_for<class Fill>(sycl::nd_range<1>(256, 64), [=](sycl::nd_item<1> item) {
        values[item.get_global_id(0)] = 1; // The check of the index is missing.
    });
    queue.wait();
    sycl::free(values, queue);
}
