#include <map>
#include <mutex>

#include "cuda/backend.h"
#include "cuda/device.h"

namespace jq::cuda {
namespace {

__global__ void probe() {}

Status query(int ordinal, Device& device) {
  JQ_TRY(check(
      cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal)));
  JQ_TRY(check(cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                      ordinal)));
  device.shared_bytes -= kStaticSharedBytes;
  cudaFuncAttributes attributes;
  if (const Status status = check(cudaFuncGetAttributes(&attributes, probe)); !status.ok()) {
    return failed("the kernels need a GPU of compute capability 8.0 or later (" + status.message +
                  ")");
  }
  device.code_version = attributes.ptxVersion;
  return {};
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

Status make_queue(cudaStream_t stream, Queue& queue, bool releases_early) {
  static std::mutex mutex;
  static std::map<int, Device> devices;

  int ordinal;
  JQ_TRY(check(cudaGetDevice(&ordinal)));
  const std::lock_guard lock(mutex);
  if (!devices.contains(ordinal)) {
    Device device;
    JQ_TRY(query(ordinal, device));
    devices[ordinal] = device;
  }
  queue = {devices[ordinal], stream, releases_early};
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
