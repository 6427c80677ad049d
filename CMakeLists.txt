cmake_minimum_required(VERSION 3.26)
project(jaxquant LANGUAGES CXX)

include(cmake/switches.cmake)
add_switch(JAXQUANT_CUDA "Build the CUDA kernels")
add_switch(JAXQUANT_ONEDNN "Build with oneDNN")
option(JAXQUANT_SANITIZE "Build with AddressSanitizer and UBSan; see scripts/sanitize" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
include(cmake/dependencies.cmake)

if(JAXQUANT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_compile_definitions(JQ_SANITIZE=1)
  add_link_options(-fsanitize=address,undefined)
endif()

# A `switch` that misses a case of its enumeration does not compile.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>
                    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>)
add_subdirectory(csrc/cpu)

find_package_headers(XLA_HEADERS jaxlib include)
find_package_headers(DLPACK_HEADERS tvm_ffi include)
# Not in a static library, from which the linker would drop the operations' registrations.
file(GLOB sources CONFIGURE_DEPENDS csrc/bindings/*.cc csrc/ops/*.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE ${sources})
target_include_directories(_core SYSTEM PRIVATE "${XLA_HEADERS}" "${DLPACK_HEADERS}")
target_compile_options(_core PRIVATE -Wall)
target_link_libraries(_core PRIVATE jaxquant_cpu)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")  # for oneDNN and libgomp
install(TARGETS _core LIBRARY DESTINATION jaxquant)

bundle_package_licenses(nanobind nanobind)
bundle_package_licenses(xla jaxlib)
bundle_package_licenses(dlpack apache-tvm-ffi)
bundle_licenses(robin-map "${PROJECT_SOURCE_DIR}/licenses/robin-map.txt")

include(cmake/nvcc.cmake)
if(JAXQUANT_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's compiler check; each target names its own
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
  target_link_libraries(_core PRIVATE jaxquant_cuda)
  target_compile_definitions(_core PRIVATE
    JQ_WITH_CUDA=1 JQ_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
  bundle_package_licenses(cutlass nvidia-cutlass)
  bundle_cuda_licenses()
else()
  message(WARNING "Building jaxquant for the CPU only. For GPUs, build with nvcc on PATH.")
endif()
