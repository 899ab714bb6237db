#include "runtime/config/yaml_document.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>

#include <ranges>
#include <set>
#include <sstream>

#include "core/error.h"
#include "core/numbers.h"
#include "core/text.h"

namespace zrun {
namespace {

constexpr int64_t max_expanded_bytes = 4 * mebi;
constexpr int64_t max_alias_depth = 100;
constexpr size_t max_merge_keys = 100;

// Measures the size and depth that a document would have with every alias expanded. It listens to the
// parser's events, because yaml-cpp's nodes do not distinguish an alias from its anchor.
class AliasSurvey : public YAML::EventHandler {
 public:
  AliasSurvey(const std::string& origin, YamlDocument& document) : origin_(origin), document_(document) {}

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override { anchors_.clear(); }

  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t anchor) override { add_scalar(anchor, ""); }
  void OnScalar(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    add_scalar(anchor, value);
  }

  void OnSequenceStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({anchor});
  }
  void OnMapStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({anchor});
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto refuse = [&](std::string_view error) {
      throw InputError("{}:{}: {}", origin_, mark.line + 1, error);
    };
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) {
      return refuse("this alias lies inside its own anchor, so it would never end; remove it");
    }
    const auto& [extent, holder] = found->second;
    expanded_bytes_ += extent.bytes;
    if (expanded_bytes_ > max_expanded_bytes) {
      refuse(fmt::format("aliases expand to more than the limit of {}; use fewer",
                         format_bytes(max_expanded_bytes)));
    }
    if (std::ssize(open_) + extent.depth > max_alias_depth) {
      refuse(fmt::format("aliases nest deeper than the limit of {} levels; use fewer", max_alias_depth));
    }
    document_.anchor_holders[holder] = true;
    add(YAML::NullAnchor, extent);
  }

 private:
  struct Extent {
    int64_t bytes = 1;
    int64_t depth = 0;
  };
  struct Collection {
    YAML::anchor_t anchor = YAML::NullAnchor;
    Extent extent;
    int64_t children = 0;
  };

  void add_scalar(YAML::anchor_t anchor, const std::string& value) {
    const bool is_top_key = open_.size() == 1 && open_.front().children % 2 == 0;
    // Only an anchor in the value makes a key an anchor holder, not one on the key itself.
    if (is_top_key) top_key_.clear();
    add(anchor, {.bytes = 1 + std::ssize(value)});
    if (is_top_key) top_key_ = value;
  }

  void close() {
    const Collection collection = open_.back();
    open_.pop_back();
    add(collection.anchor, collection.extent);
  }

  void add(YAML::anchor_t anchor, Extent extent) {
    if (open_.empty()) return;
    if (anchor != YAML::NullAnchor) {
      const std::string holder = top_key_.size() <= kibi ? top_key_ : "";
      anchors_[anchor] = {extent, holder};
      document_.anchor_holders.try_emplace(holder);
    }
    Collection& parent = open_.back();
    parent.extent.bytes += extent.bytes;
    parent.extent.depth = std::max(parent.extent.depth, extent.depth + 1);
    ++parent.children;
  }

  const std::string& origin_;
  YamlDocument& document_;
  std::vector<Collection> open_;
  // The anchors whose values have ended, with their top-level keys.
  std::map<YAML::anchor_t, std::pair<Extent, std::string>> anchors_;
  std::string top_key_;
  int64_t expanded_bytes_ = 0;
};

// yaml-cpp tags a plain scalar with "?". In quotes, << is an ordinary key.
bool is_merge_key(const YAML::Node& key) {
  return key.Tag() == "tag:yaml.org,2002:merge" ||
         (key.Tag() == "?" && key.IsScalar() && key.Scalar() == "<<");
}

// The mappings that one merge key names, in order of precedence.
std::vector<YAML::Node> merge_sources(const YAML::Node& key, const YAML::Node& value,
                                      const std::string& origin) {
  std::vector<YAML::Node> sources;
  if (value.IsSequence()) {
    for (const YAML::Node& entry : value) sources.push_back(entry);
  } else {
    sources.push_back(value);
  }
  if (std::ranges::all_of(sources, &YAML::Node::IsMap)) return sources;
  throw InputError(
      "{}:{}: '<<' needs a mapping or a list of mappings, as in '<<: *name' or '<<: [*one, *other]'", origin,
      key.Mark().line + 1);
}

// A mapping's own keys win, then those of its last merge key. Merged entries keep their line numbers.
void resolve_merge_keys(YAML::Node node, const std::string& origin) {
  if (node.IsSequence()) {
    for (const YAML::Node& entry : node) resolve_merge_keys(entry, origin);
  }
  if (!node.IsMap()) return;
  std::vector<std::pair<YAML::Node, YAML::Node>> merges;
  std::set<std::string> taken;
  for (const auto& entry : node) {
    resolve_merge_keys(entry.second, origin);
    if (is_merge_key(entry.first)) {
      merges.emplace_back(entry.first, entry.second);
    } else {
      taken.insert(entry.first.Scalar());
    }
  }
  if (merges.size() > max_merge_keys) {
    throw InputError("{}:{}: a mapping has over {} '<<' keys; use one with a list of mappings", origin,
                     node.Mark().line + 1, max_merge_keys);
  }
  for (const auto& [key, value] : merges | std::views::reverse) {
    node.remove(key);
    for (const YAML::Node& source : merge_sources(key, value, origin)) {
      // A duplicate key within one source is kept, so that it is reported later.
      for (const auto& entry : source) {
        if (!taken.contains(entry.first.Scalar())) node.force_insert(entry.first, entry.second);
      }
      for (const auto& entry : source) taken.insert(entry.first.Scalar());
    }
  }
}

std::vector<YAML::Node> load_documents(const std::string& text, const std::string& origin) {
  try {
    return YAML::LoadAll(text);
  } catch (const YAML::DeepRecursion& error) {
    throw InputError("{}: YAML is nested deeper than the limit of {} levels", origin, error.depth());
  } catch (const YAML::Exception& error) {
    if (const size_t at = text.find(":\xc2\xa0"); at != std::string::npos) {
      throw InputError("{}:{}: a non-breaking space follows a colon; type a plain one", origin,
                       std::ranges::count(std::string_view(text).substr(0, at), '\n') + 1);
    }
    const bool has_tabs = text.find("\n\t") != std::string::npos;
    throw InputError("{}:{}: invalid YAML: {}{}", origin, error.mark.line + 1, error.msg,
                     has_tabs ? "; indent with spaces, not tabs" : "");
  }
}

}  // namespace

YamlDocument parse_yaml(const std::string& text, const std::string& origin) {
  const std::vector<YAML::Node> documents = load_documents(text, origin);
  const auto filled = [](const YAML::Node& document) { return !document.IsNull(); };
  if (std::ranges::count_if(documents, filled) > 1) {
    throw InputError("{}: the file holds several YAML documents; remove the '---' between them", origin);
  }
  const auto root = std::ranges::find_if(documents, filled);
  if (root == documents.end()) return {};

  YamlDocument document{*root};
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  AliasSurvey survey(origin, document);
  for (size_t index = 0; index < documents.size(); ++index) parser.HandleNextDocument(survey);
  document.anchor_holders.erase("");
  resolve_merge_keys(document.root, origin);
  return document;
}

}  // namespace zrun
