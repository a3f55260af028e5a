add_custom_target(kit_contents DEPENDS programs on_every_rank scenarios workloads
  cart_pole char_gpt fashion_mnist gan minimal starter)

add_test(NAME Kit.logic COMMAND ${DDPLAUNCH_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/kit_test.py)
set_tests_properties(Kit.logic PROPERTIES LABELS unit TIMEOUT 60)

# A kit runs on the LibTorch of its Python, so only scripts/test knows whether one can be tried.
if(NOT DDPLAUNCH_KIT_ENVIRONMENT)
  return()
endif()
set(archive ${CMAKE_CURRENT_BINARY_DIR}/kit.pyz)
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_dir)
add_test(NAME Kit.pack COMMAND ${DDPLAUNCH_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/pack.py
  ${PROJECT_BINARY_DIR} ${compiler_dir}/.. ${archive})
set_tests_properties(Kit.pack PROPERTIES LABELS kit TIMEOUT 120 COST 100 FIXTURES_SETUP packed_kit)

function(add_moved_kit_test stage)
  add_test(NAME Kit.moved.${stage} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/moved_kit_test.sh
    ${archive} ${DDPLAUNCH_KIT_ENVIRONMENT} ${stage} ${ARGN})
  set_tests_properties(Kit.moved.${stage} PROPERTIES
    LABELS kit TIMEOUT 600 COST 100 SKIP_RETURN_CODE 77 FIXTURES_REQUIRED packed_kit)
endfunction()
# Other tests run every suite of on_every_rank. Here are those that read the kit's own files.
add_moved_kit_test(one --only check Checkpoints StoredModel Weights example.* profile)
add_moved_kit_test(two --only resume.* example.* mesh.tensor Context)
# torch.compile takes minutes for the larger models, so here it gets the smallest.
add_moved_kit_test(speed --only gpt2.split gpt2.sharded gpt2.fsdp2 gpt2.losses
  resnet50.whole resnet50.tuned resnet50.losses mlp.whole mlp.compile mlp.losses)
