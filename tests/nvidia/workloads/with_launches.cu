// Launches and pointers that a checked kernel could break or accuse. With `wrong`, the marked lines overrun.
#include <cooperative_groups.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thrust/device_vector.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#define OK(call) ((call) ? (printf("line %d: %s\n", __LINE__, cudaGetErrorName(cudaGetLastError())), exit(1)) : (void)0)

enum { N = 256, MANY = 1 << 20 };

static int *a, *b, *many;

static void show(const char *name, const int *values, int count = N) {
    OK(cudaDeviceSynchronize() || cudaGetLastError());
    unsigned hash = 0;
    for (int i = 0; i < count; i++)
        hash = 31 * hash + values[i];
    printf("%s %u\n", name, hash);
}

__global__ void backwards(int *end) { end[-1 - (int)threadIdx.x] += threadIdx.x; }
__global__ void biased(int *origin, long first) { origin[first + threadIdx.x] += 1; }
__global__ void across(int *from, int *to) { from[to - from + threadIdx.x] += from[threadIdx.x]; }
__global__ void by_distance(int *from, long distance) { from[distance + threadIdx.x] += 2; }
__global__ void by_table(int *from, const long *distances) { from[distances[0] + threadIdx.x] += 3; }

static void pointers() {
    long *distance;
    OK(cudaMallocManaged(&distance, sizeof *distance));
    *distance = b - a;
    backwards<<<1, N>>>(a + N);
    biased<<<1, N>>>(a + 5, b - (a + 5));
    across<<<1, N>>>(a, b);
    by_distance<<<1, N>>>(a, b - a);
    by_table<<<1, N>>>(a, distance);
    show("pointers", b);
    OK(cudaFree(distance));
}

// It has all the registers that 1,024 threads can have, and every block waits for all the others.
__global__ void __maxnreg__(64) crowded(int *values, int step) {
    int kept[44], i = blockIdx.x * blockDim.x + threadIdx.x;
#pragma unroll
    for (int k = 0; k < 44; k++)
        kept[k] = values[(i + k * step) % MANY];
    cooperative_groups::this_grid().sync();
    int sum = 0;
#pragma unroll
    for (int k = 0; k < 44; k++)
        sum = sum * kept[43 - k] + kept[k];
    values[i] = sum;
}

__global__ void roomy(int *values) {
    extern __shared__ int shared[];
    shared[20000 + threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = shared[20000 + N - 1 - threadIdx.x];
}

struct Large {
    int numbers[1020], *values;
};

__managed__ int total;
__constant__ int factor;

__global__ void with_variables(Large large) {
    atomicAdd(&total, factor * large.values[threadIdx.x] + large.numbers[threadIdx.x]);
    if (threadIdx.x == 0)
        printf("the factor is %d\n", factor);
}

__global__ void __cluster_dims__(2) clustered(int *values) {
    __shared__ int own;
    auto cluster = cooperative_groups::this_cluster();
    own = values[blockIdx.x];
    cluster.sync();
    values[blockIdx.x] = *cluster.map_shared_rank(&own, 1 - cluster.block_rank());
    cluster.sync();
}

static void limits() {
    int each, processors, step = 7;
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, crowded, 1024, 0));
    OK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    void *arguments[] = {&many, &step};
    OK(cudaLaunchCooperativeKernel(crowded, each * processors, 1024, arguments));
    show("cooperative", many, MANY);

    roomy<<<1, N, 100000>>>(a);
    printf("with too much shared memory: %d\n", cudaGetLastError());
    OK(cudaFuncSetAttribute(roomy, cudaFuncAttributeMaxDynamicSharedMemorySize, 100000));
    roomy<<<1, N, 100000>>>(a);
    clustered<<<4, 1>>>(a);
    show("shared memory", a);

    OK(cudaMemcpyToSymbol(factor, &step, sizeof step));
    with_variables<<<1, N>>>({{1, 2, 3}, a});
    show("variables", &total, 1);
    cudaFuncAttributes attributes;
    OK(cudaFuncGetAttributes(&attributes, with_variables));
    printf("%d registers\n", attributes.numRegs);
}

__global__ void captured(int *values, int last) { values[last] += 1; } //~ buffer-overflow
__global__ void updated(int *values, int last) { values[last] += 2; }  //~ buffer-overflow
__global__ void edited(int *values, int last) { values[last] += 3; }   //~ buffer-overflow
__global__ void in_child(int *values, int last) { values[last] += 4; } //~ buffer-overflow
__global__ void orphaned(int *values, int last) { values[last] += 5; } //~ buffer-overflow

static void graphs(int last) {
    cudaStream_t stream;
    OK(cudaStreamCreate(&stream));
    auto capture = [=](void (*kernel)(int *, int)) {
        cudaGraph_t graph;
        OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        kernel<<<1, 1, 0, stream>>>(a, last);
        OK(cudaStreamEndCapture(stream, &graph));
        return graph;
    };
    cudaGraph_t graph = capture(captured), parent;
    cudaGraphExec_t executable;
    OK(cudaGraphInstantiate(&executable, graph) || cudaGraphLaunch(executable, stream));

    cudaGraphExecUpdateResultInfo result;
    OK(cudaGraphExecUpdate(executable, capture(updated), &result) || cudaGraphLaunch(executable, stream));

    cudaGraphNode_t node;
    size_t count = 1;
    cudaKernelNodeParams parameters;
    OK(cudaGraphGetNodes(graph, &node, &count) || cudaGraphKernelNodeGetParams(node, &parameters));
    printf("the node has its own kernel: %d\n", parameters.func == (void *)captured);
    parameters.func = (void *)edited;
    OK(cudaGraphExecKernelNodeSetParams(executable, node, &parameters) || cudaGraphLaunch(executable, stream));

    OK(cudaGraphCreate(&parent, 0) || cudaGraphAddChildGraphNode(&node, parent, NULL, 0, capture(in_child)));
    OK(cudaGraphInstantiate(&executable, parent) || cudaGraphLaunch(executable, stream));

    orphaned<<<1, 1, 0, stream>>>(a, last);
    OK(cudaStreamDestroy(stream));
    show("graphs", a);
}

struct ByLastDigit {
    __device__ bool operator()(int left, int right) const { return left % 10 < right % 10; }
};

template <class Key> static void sort_and_scan(int count) {
    thrust::device_vector<Key> keys(many, many + count);
    thrust::device_vector<int> values(many, many + count);
    thrust::sort_by_key(keys.begin(), keys.end(), values.begin());
    thrust::stable_sort(values.begin(), values.end(), ByLastDigit());
    thrust::inclusive_scan(values.begin(), values.end(), many);
    show("thrust", many, count);
}

int main(int, char **argv) {
    OK(cudaMallocManaged(&a, N * sizeof(int)) || cudaMallocManaged(&b, N * sizeof(int)));
    OK(cudaMallocManaged(&many, MANY * sizeof(int)));
    for (int i = 0; i < MANY; i++)
        many[i] = a[i % N] = b[i % N] = i * 7919u % 1000;
    pointers();
    limits();
    graphs(strcmp(argv[1], "wrong") ? N - 1 : N);
    for (int count : {1, 1001, 777777}) {
        sort_and_scan<char>(count);
        sort_and_scan<double>(count);
    }
    return cudaFree(a) || cudaFree(b) || cudaFree(many);
}
