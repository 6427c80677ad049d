file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(jaxquant_cpu STATIC kernels/portable.cc kernels/activation_table.cc matmul/product.cc
  matmul/ragged.cc matmul/segmented.cc ${sources})
target_include_directories(jaxquant_cpu PUBLIC ..)
# A contracted multiply-add would round differently from the rules in docs/numerics.md.
target_compile_options(jaxquant_cpu PRIVATE
  -Wall -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-strict-aliasing)

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
target_link_libraries(jaxquant_cpu PRIVATE Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

# libgomp comes with the compiler, so a machine that only runs the wheel may lack it. It keeps its
# name, which makes the loader give torch and jaxquant one copy, and so one team of threads.
if(OpenMP_gomp_LIBRARY AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  bundle_library("${OpenMP_gomp_LIBRARY}" libgomp.so.1)
  bundle_licenses(libgomp "${PROJECT_SOURCE_DIR}/licenses/libgomp.txt")
endif()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" JAXQUANT_X86)
if(JAXQUANT_X86)
  target_sources(jaxquant_cpu PRIVATE kernels/avx2.cc)
endif()

if(JAXQUANT_ONEDNN AND JAXQUANT_X86 AND OpenMP_CXX_FOUND)
  # Its wheel installs into the prefix of the environment, three levels above site-packages.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(m.distribution('onednn-devel-cpu-gomp').locate_file('../../..').resolve())"
    OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(DEFINED ENV{dnnl_DIR})
    set(prefix "$ENV{dnnl_DIR}")
  endif()
  find_package(dnnl CONFIG QUIET PATHS ${prefix} NO_DEFAULT_PATH)
endif()

if(dnnl_FOUND)
  if(dnnl_VERSION VERSION_LESS 3.2 OR NOT DNNL_CPU_RUNTIME STREQUAL "OMP")
    message(FATAL_ERROR "The oneDNN in ${dnnl_DIR} must be 3.2 or later, and built for OpenMP.")
  endif()
  target_sources(jaxquant_cpu PRIVATE kernels/avx512.cc matmul/amx.cc matmul/onednn.cc)
  target_link_libraries(jaxquant_cpu PRIVATE DNNL::dnnl)
  target_compile_definitions(jaxquant_cpu PUBLIC JQ_WITH_ONEDNN=1)

  get_target_property(library DNNL::dnnl LOCATION)
  bundle_library("${library}" libdnnl.so.${dnnl_VERSION_MAJOR})
  cmake_path(GET library PARENT_PATH folder)
  file(GLOB notices "${folder}/../share/doc/*dnn*/LICENSE"
                    "${folder}/../share/doc/*dnn*/THIRD-PARTY-PROGRAMS")
  bundle_licenses(onednn ${notices})
elseif(JAXQUANT_ONEDNN STREQUAL "ON")
  message(FATAL_ERROR "oneDNN needs x86-64, OpenMP, and either its wheel or dnnl_DIR.")
elseif(JAXQUANT_ONEDNN AND JAXQUANT_X86)
  message(WARNING "Building jaxquant without oneDNN: products will not use VNNI or AMX.")
endif()
