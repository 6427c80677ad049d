# Chooses nvcc, or turns JAXQUANT_CUDA from AUTO to OFF. scripts/setup searches in the same order.
if(NOT JAXQUANT_CUDA OR CMAKE_CUDA_COMPILER OR NOT "$ENV{CUDACXX}" STREQUAL "")
  return()
endif()

find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS ENV PATH /usr/local/cuda PATH_SUFFIXES bin
             NO_DEFAULT_PATH)
if(NOT NVCC AND JAXQUANT_CUDA STREQUAL "AUTO")
  set(JAXQUANT_CUDA OFF)
  return()
elseif(NOT NVCC)
  message(FATAL_ERROR "JAXQUANT_CUDA is ON, but there is no nvcc: put it on PATH, or set CUDA_HOME.")
endif()

# An old nvcc would fail CMake's own check of the compiler, with no word about its age.
execute_process(COMMAND "${NVCC}" --version OUTPUT_VARIABLE banner)
if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.8)
  message(FATAL_ERROR "${NVCC} is CUDA ${CMAKE_MATCH_1}, and jaxquant needs 12.8 or later. "
                      "Set CUDA_HOME to a newer one, or JAXQUANT_CUDA=OFF to build for the CPU.")
endif()
set(CMAKE_CUDA_COMPILER "${NVCC}")
