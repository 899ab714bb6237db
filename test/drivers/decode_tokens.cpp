// Given a tokenizer.json, answers each line of token ids, a JSON list, with the ways to decode them.

#include <iostream>

#include "core/text_file.h"
#include "data/tokenizer/detokenizer.h"

int main(int argc, char** argv) {
  if (argc != 2) return 1;
  try {
    const zrun::Detokenizer detokenizer({.path = argv[1], .json = zrun::read_text_file(argv[1], zrun::gibi)});
    for (std::string line; std::getline(std::cin, line);) {
      const auto ids = zrun::Json::parse(line).get<std::vector<int32_t>>();
      const zrun::Json answer{{"text", detokenizer.decode(ids)},
                              {"continued", detokenizer.decode(ids, true)},
                              {"settled", detokenizer.decode_settled(ids)}};
      std::cout << answer.dump() << '\n';
    }
  } catch (const zrun::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
