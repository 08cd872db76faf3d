if(NOT TARGET sparsec::sparsec)
  get_filename_component(_sparsec_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(sparsec::sparsec SHARED IMPORTED)
  set_target_properties(sparsec::sparsec PROPERTIES
    IMPORTED_LOCATION "${_sparsec_prefix}/lib/libsparsec.so"
    IMPORTED_SONAME libsparsec.so
    INTERFACE_INCLUDE_DIRECTORIES "${_sparsec_prefix}/include")
  unset(_sparsec_prefix)
endif()
