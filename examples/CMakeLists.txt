find_package(ZLIB REQUIRED)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
# Their time is spent in LibTorch, and optimizing them would add a tenth to the tests' build.
if(DDPLAUNCH_BUILD_TESTS)
  add_compile_options(-O0)
endif()

foreach(name cart_pole distilgpt2 gan minimal resnet18 starter)
  ddplaunch_add_trainer(${name} ${name}/train.cpp)
endforeach()

ddplaunch_add_trainer(char_gpt char_gpt/train.cpp char_gpt/corpus.cpp)
target_link_libraries(char_gpt PRIVATE CLI11::CLI11)

ddplaunch_add_trainer(gpt2_lora gpt2_lora/train.cpp)
target_link_libraries(gpt2_lora PRIVATE CLI11::CLI11 Boost::json)

ddplaunch_add_trainer(fashion_mnist fashion_mnist/train.cpp fashion_mnist/idx_file.cpp)
target_link_libraries(fashion_mnist PRIVATE CLI11::CLI11 ZLIB::ZLIB)
