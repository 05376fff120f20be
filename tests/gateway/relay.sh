#!/usr/bin/env bash
# A program with no library at all. The second role hears the first, and the reward is a parity.
set -eu
export LC_ALL=C
address=${OPENAI_BASE_URL#http://}
address=${address%/v1}

ask() { # sets `reply`, which stays escaped as in JSON
    local body='{"model": "'$1'", "messages": [{"role": "user", "content": "'$2'"}]}'
    local content='"content": ?"(([^"\\]|\\.)*)"'
    exec 3<>"/dev/tcp/${address%:*}/${address#*:}"
    printf 'POST /v1/chat/completions HTTP/1.0\r\nHost: %s\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s' \
        "$address" "$OPENAI_API_KEY" "${#body}" "$body" >&3
    read -r -d '' response <&3 || true
    [[ $response =~ $content ]]
    reply=${BASH_REMATCH[1]}
}

read -r problem
ask first "Say ${problem//[^0-9]/}"
echo "The first role said $reply"
ask second "Heard: $reply"
read -r sum _ < <(cksum <<<"$reply")
echo $((1 - sum % 2))
