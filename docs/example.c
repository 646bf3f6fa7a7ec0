// A Level Zero program with two bugs that the driver lets pass.
#include <level_zero/ze_api.h>
#include <stdio.h>

enum { COUNT = 250 };

int main(void) {
    uint32_t one = 1;
    ze_driver_handle_t driver;
    ze_device_handle_t device;
    ze_context_handle_t context;
    ze_command_list_handle_t list;
    ze_context_desc_t context_desc = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    ze_device_mem_alloc_desc_t desc = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    ze_command_queue_desc_t queue_desc = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                          .mode = ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS};
    if (zeInit(0) || zeDriverGet(&one, &driver) || zeDeviceGet(driver, &one, &device) ||
        zeContextCreate(driver, &context_desc, &context) ||
        zeCommandListCreateImmediate(context, device, &queue_desc, &list)) {
        fputs("no GPU\n", stderr);
        return 1;
    }

    void *weights, *biases;
    zeMemAllocDevice(context, &desc, COUNT * sizeof(float), 0, device, &weights);
    zeMemAllocDevice(context, &desc, sizeof(float), 0, device, &biases);

    float values[COUNT + 1] = {0};
    zeCommandListAppendMemoryCopy(list, weights, values, sizeof values, NULL, 0, NULL);

    zeMemFree(context, weights);
    zeCommandListDestroy(list);
    zeContextDestroy(context);
    return 0;
}
