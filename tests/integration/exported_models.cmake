# Tests of ddplaunch.export, and of the models that it writes.

# The exporter compiles with the build's compiler, and is taken from the checkout.
function(add_exporter_test name script)
  add_integration_test(${name} ${DDPLAUNCH_PEER_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(${name} PROPERTIES COST 100 ENVIRONMENT
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/python;CXX=${CMAKE_CXX_COMPILER};OMP_NUM_THREADS=1")
endfunction()
set(models ${CMAKE_CURRENT_BINARY_DIR}/compiled_models)
add_exporter_test(Compiled.export compiled_models.py ${models})
set_tests_properties(Compiled.export PROPERTIES FIXTURES_SETUP compiled_models COST 200)
run_on_ranks(Compiled shm 1 3)
run_on_ranks(Compiled gloo 2)
run_on_simulated_devices(Compiled 0-2)
foreach(run shm.1_ranks shm.3_ranks gloo.2_ranks simulated.0-2)
  set_property(TEST Compiled.${run} APPEND PROPERTY ENVIRONMENT COMPILED_MODELS=${models})
  set_tests_properties(Compiled.${run} PROPERTIES FIXTURES_REQUIRED compiled_models)
endforeach()
add_exporter_test(Exporter.traces_and_refusals exporter_test.py)
foreach(example Gpt2 Resnet)
  add_exporter_test(ExportedExamples.${example} exported_examples_test.py ${PROJECT_BINARY_DIR} ${example})
endforeach()
