#include <map>
#include <mutex>

#include "cuda/backend.h"
#include "cuda/device.h"

namespace jq::cuda {
namespace {

__global__ void probe() {}

// Clusters cannot span the chip's groups of multiprocessors, whose sizes vary from card to card.
Status count_clusters(Device& device) {
  JQ_TRY(check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.shared_bytes)));
  for (unsigned size = 1; size <= kMaxCluster; ++size) {
    cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config = {.gridDim = size,
                                       .blockDim = 1,
                                       .dynamicSmemBytes = size_t(device.shared_bytes),
                                       .attrs = &cluster,
                                       .numAttrs = 1};
    JQ_TRY(check(cudaOccupancyMaxActiveClusters(&device.clusters[size], probe, &config)));
  }
  return {};
}

Status query(int ordinal, Device& device) {
  device.ordinal = ordinal;
  JQ_TRY(check(
      cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal)));
  JQ_TRY(check(cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                      ordinal)));
  device.shared_bytes -= kStaticSharedBytes;
  int kilohertz, bits;
  JQ_TRY(check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, ordinal)));
  JQ_TRY(check(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, ordinal)));
  device.memory_rate = 2e-6f * kilohertz * bits / 8;
  cudaFuncAttributes attributes;
  if (const Status status = check(cudaFuncGetAttributes(&attributes, probe)); !status.ok()) {
    return failed("the kernels need a GPU of compute capability 8.0 or later (" + status.message +
                  ")");
  }
  device.code_version = attributes.ptxVersion;
  return device.hopper() ? count_clusters(device) : Status{};
}

const char* describe_kernels(int capability) {
  if (capability < 80) return "none: compute capability 8.0 or later is needed";
  if (capability < 89) return "mma.sync, with fp8 widened to float16";
  if (capability == 89) return "mma.sync";
  return capability == 90 ? "wgmma and TMA" : "mma.sync, compiled from PTX at first use";
}

}  // namespace

Status check(cudaError_t error) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // so that the next call starts clean
  return failed(std::string("CUDA: ") + cudaGetErrorString(error));
}

Status make_queue(cudaStream_t stream, Queue& queue, Release release) {
  static std::mutex mutex;
  static std::map<int, Device> devices;

  int ordinal;
  JQ_TRY(check(cudaGetDevice(&ordinal)));
  const std::lock_guard lock(mutex);
  if (!devices.contains(ordinal)) {
    Device device{};
    JQ_TRY(query(ordinal, device));
    devices[ordinal] = device;
  }
  queue = {devices[ordinal], stream, release};
  return {};
}

Status DeviceScope::enter(int device) {
  int current;
  JQ_TRY(check(cudaGetDevice(&current)));
  if (current != device) previous_ = current;
  // Even for the current device: a new thread has no context yet, and the driver needs one.
  return check(cudaSetDevice(device));
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

std::vector<DeviceSummary> list_devices() {
  std::vector<DeviceSummary> devices;
  int count;
  if (!check(cudaGetDeviceCount(&count)).ok()) return devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties;
    if (!check(cudaGetDeviceProperties(&properties, ordinal)).ok()) break;
    const int capability = 10 * properties.major + properties.minor;
    devices.push_back({properties.name, capability, properties.multiProcessorCount,
                       describe_kernels(capability)});
  }
  return devices;
}

}  // namespace jq::cuda
