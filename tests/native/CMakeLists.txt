add_executable(kernels_test kernels_test.cpp)
target_include_directories(kernels_test PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(kernels_test PRIVATE core)

if(avx2)
  set(emulation -include ${CMAKE_CURRENT_SOURCE_DIR}/emulated_vnni.h -O1 -Wno-ignored-attributes)
  add_kernels(kernels_test avx_vnni_emulated ${avx2} ${emulation})
  add_kernels(kernels_test avx512_vnni_emulated ${avx512} ${emulation})
endif()
