set(JAXQUANT_PORTABLE_ARCHITECTURES "80-real;89;90a-real" CACHE STRING
    "What every kernel but Hopper's own is compiled for. Newer chips run the PTX of 89.")

find_package(CUDAToolkit 12.8 REQUIRED)
find_package_headers(CUTLASS_HEADERS cutlass_library source/include)

# These use wgmma, which only sm_90a has. Each holds one kind of product, so they build in parallel.
file(GLOB hopper_sources CONFIGURE_DEPENDS matmul/instances/*.cu)
add_library(jaxquant_hopper OBJECT ${hopper_sources})
set_target_properties(jaxquant_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cc)
list(REMOVE_ITEM sources ${hopper_sources})
add_library(jaxquant_cuda STATIC ${sources} $<TARGET_OBJECTS:jaxquant_hopper>)
set_target_properties(jaxquant_cuda PROPERTIES
  CUDA_ARCHITECTURES "${JAXQUANT_PORTABLE_ARCHITECTURES}")
target_link_libraries(jaxquant_cuda PRIVATE CUDA::cudart_static)

foreach(target jaxquant_hopper jaxquant_cuda)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE ..)
  target_include_directories(${target} SYSTEM PRIVATE "${CUTLASS_HEADERS}")
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
endforeach()
