#include "hub_upload/up/preupload.h"

namespace zrun::hub {
namespace {

constexpr int64_t files_per_call = 256;
constexpr int64_t sample_bytes = 512;
constexpr int64_t max_text_bytes = 4 * mebi;
// The Hub asks for at most 10 MB inside a commit, unless a .gitattributes overrules it.
constexpr int64_t max_small_bytes = 64 * mebi;

Json rules_in(std::span<const Item> items, const Stop& stop) {
  Json rules = Json::object();
  for (const Item& item : items) {
    const std::string& path = item.source.path_in_repo;
    if (path != ".gitignore" && path != attributes_name) continue;
    rules[path == attributes_name ? "gitAttributes" : "gitIgnore"] =
        item.source.read_start(max_text_bytes, stop);
  }
  return rules;
}

// An invalid model card would make the commit fail after everything has been sent.
void require_valid_card(const Repo& repo, const SourceFile& card, const Stop& stop) {
  HubSession& session = repo.session();
  const std::string action = "upload " + card.path.string();
  const Json body{{"content", card.read_start(max_text_bytes, stop)}, {"repoType", repo.id().type}};
  const HttpResponse response = session.call_with_token(
      action, json_request(session.settings().endpoint + "/api/validate-yaml", body), stop);
  if (response.status == 400) {
    throw InputError(
        "{}", RequestError(action, response, "fix the YAML at its top, or pass --exclude README.md").what());
  }
}

void apply_upload_mode(const Json& verdict, Item& item) {
  item.remote_id = text_member(verdict, "oid");
  const int64_t most_inline_bytes = text_member(verdict, "uploadMode") == "lfs" ? 0 : max_small_bytes;
  item.kind = item.source.stamp.size > most_inline_bytes ? Item::Kind::large : Item::Kind::small;
  if (member(verdict, "shouldIgnore") == true) item.kind = Item::Kind::ignored;
}

}  // namespace

void classify(const Destination& destination, std::span<const Item> all, std::span<Item* const> pending,
              const Stop& stop) {
  const Repo& repo = destination.repo;
  const std::string action = "write to " + repo.id().name;
  Json query = rules_in(all, stop);
  for_each_chunk({0, std::ssize(pending)}, files_per_call, [&](Range range) {
    const std::span batch = pending.subspan(range.begin, range.size());
    query["files"] = Json::array();
    for (const Item* item : batch) {
      query["files"].push_back({{"path", item->source.path_in_repo},
                                {"size", item->source.stamp.size},
                                {"sample", to_base64(item->source.read_start(sample_bytes, stop))}});
    }
    const Json reply =
        json_of(action, repo.session().call_with_token(
                            action, json_request(destination.write_url("preupload"), query), stop));
    std::map<std::string, const Json*> verdicts;
    for (const Json& verdict : member(reply, "files")) verdicts[text_member(verdict, "path")] = &verdict;
    for (Item* item : batch) {
      const auto verdict = verdicts.find(item->source.path_in_repo);
      if (verdict == verdicts.end()) {
        throw_bad_reply(action, "leaves out " + in_quotes(item->source.path_in_repo));
      }
      apply_upload_mode(*verdict->second, *item);
      if (item->source.path_in_repo == "README.md" && item->kind == Item::Kind::small) {
        require_valid_card(repo, item->source, stop);
      }
    }
  });
}

}  // namespace zrun::hub
