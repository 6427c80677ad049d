# Finds other projects' headers, and puts their libraries and licences into the wheel. NOTICE lists
# the projects.

# Sets `variable` to a folder of headers inside a Python package that the build requires.
function(find_package_headers variable package folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${root}/${folder}" PARENT_SCOPE)
endfunction()

# Puts a shared library beside the extension, under the name that the loader asks for.
function(bundle_library path soname)
  file(REAL_PATH "${path}" path)
  install(FILES "${path}" DESTINATION jaxquant RENAME ${soname})
endfunction()

# Puts the files after `project` into licenses/<project> of the wheel's metadata.
function(bundle_licenses project)
  if(NOT SKBUILD)
    return()
  elseif(ARGN)
    install(FILES ${ARGN} DESTINATION "${SKBUILD_METADATA_DIR}/licenses/${project}")
  else()
    message(WARNING "Found no licence file of ${project}. Add it before you pass this wheel on.")
  endif()
endfunction()

# The same, with the licence files of a Python distribution that the build requires.
function(bundle_package_licenses project distribution)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(*(f.locate() for f in m.files('${distribution}') if f.match('*.dist-info/licenses/*')), sep=';')"
    OUTPUT_VARIABLE files OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  bundle_licenses(${project} ${files})
endfunction()

# Each way of installing the CUDA toolkit keeps its licence somewhere else.
function(bundle_cuda_licenses)
  find_package(CUDAToolkit REQUIRED QUIET)
  file(REAL_PATH "${CUDAToolkit_BIN_DIR}/.." root)
  set(wheel_license "nvidia_cuda_runtime-*.dist-info/licenses/License.txt")
  foreach(pattern
      "${root}/EULA.txt"
      "${root}/../../${wheel_license}"
      "${root}/*/${wheel_license}"
      "/usr/share/doc/cuda-cudart-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}/copyright"
      "/usr/share/licenses/cuda-cudart-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}/LICENSE")
    file(GLOB files "${pattern}")
    if(files)
      break()
    endif()
  endforeach()
  bundle_licenses(cuda-runtime ${files})
endfunction()
