import json
import urllib.request


def ask(episode, messages):
    body = json.dumps({"messages": messages}).encode()
    key = {"Authorization": f"Bearer {episode.api_key}"}
    request = urllib.request.Request(f"{episode.base_url}/chat/completions", body, key)
    with urllib.request.urlopen(request) as reply:
        return [*messages, json.load(reply)["choices"][0]["message"]]


def run(episode):
    first = ask(episode, episode.messages)
    second = ask(episode, [*first, {"role": "user", "content": "a"}])
    other = ask(episode, [{"role": "user", "content": "Anew?"}])
    return (len(second[-1]["content"]) + len(other[-1]["content"])) % 3
