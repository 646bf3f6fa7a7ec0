// Work that is mostly malloc and free. Prints the processor seconds that it took.
#include <ctime>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "gpu.h"

static size_t next(uint64_t &state, size_t limit) {
    state = state * 6364136223846793005u + 1;
    return (state >> 32) * limit >> 32;
}

// An index of words, whose entries keep being replaced.
static void containers(uint64_t state) {
    std::map<std::string, std::vector<int>> index;
    for (int step = 0; step < 300000; step++) {
        std::string word = "a word too long to be inline: " + std::to_string(next(state, 2000));
        std::vector<int> &places = index[word];
        places.push_back(step);
        if (!next(state, 8))
            index.erase(word);
    }
}

// Nothing but the calls, with a thousand blocks live.
static void pairs(uint64_t state) {
    std::vector<void *> blocks(1000);
    for (int step = 0; step < 2000000; step++) {
        void *&block = blocks[next(state, blocks.size())];
        free(block);
        *(volatile char *)(block = malloc(16 + next(state, 500))) = 1;
    }
    for (void *block : blocks)
        free(block);
}

int main(int, char **argv) {
    gpu_init();
    OK(gpu_free(gpu_alloc(1)));
    auto work = strcmp(argv[1], "pairs") ? containers : pairs;
    clock_t start = clock();
    std::thread other(work, 1);
    work(2);
    other.join();
    printf("%f\n", double(clock() - start) / CLOCKS_PER_SEC);
    gpu_shutdown();
}
