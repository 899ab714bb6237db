#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "data/chat/options.h"

// The values of `chat_template` that name a chat format, as axolotl spells them.
namespace zrun {

struct TokenizerTemplates;

// With this prefix, a name applies only to a model that has no template.
constexpr std::string_view fallback_template_prefix = "tokenizer_default_fallback_";

std::vector<std::string_view> template_names();
bool is_template_name(std::string_view name);  // The name may have the fallback prefix.

// Pass the result through choose_template before rendering it.
TemplateText named_template(std::string_view name);

// Returns the template to render with, or nothing for the model's own. Throws an InputError for a name that
// only the model's own template can supply, if that is of another format.
std::optional<TemplateText> choose_template(const std::optional<TemplateText>& configured,
                                            const TokenizerTemplates& model);

// Returns a template that gives `message` to a chat without a system message. An empty one changes nothing.
std::string with_default_system_message(const std::string& source, const std::string& message);

}  // namespace zrun
