// Answers each line {"template": ..., "variables": ...} of its input with {"text": ...} or {"error": ...}.

#include <iostream>
#include <optional>

#include "core/json.h"
#include "data/jinja/template.h"

int main() {
  std::ios::sync_with_stdio(false);
  std::optional<zrun::jinja::Template> compiled;  // Kept while the source stays the same.
  std::string compiled_source;
  for (std::string line; std::getline(std::cin, line);) {
    const auto request = zrun::OrderedJson::parse(line);
    zrun::OrderedJson answer;
    try {
      const auto& source = request.at("template").get_ref<const std::string&>();
      if (!compiled || source != compiled_source) compiled = zrun::jinja::Template(source, "template");
      compiled_source = source;
      answer["text"] = compiled->render(request.at("variables"));
    } catch (const zrun::InputError& error) {
      answer["error"] = error.what();
    }
    std::cout << answer.dump() << '\n';
  }
}
