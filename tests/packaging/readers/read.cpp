#include <ddplaunch/webdataset.h>

#include <iostream>

int main(int /*argc*/, char** argv) {
  const auto reader = ddplaunch::webdataset_stream({}).open(argv[1]);
  while (const auto sample = reader->next()) std::cout << "key " << sample->key() << '\n';
}
