#!/bin/bash
echo 0 >/logs/verifier/reward.txt
if [[ $(cat /app/answer) == "5 words" && $(count <(echo a b)) == "2 words" ]]; then
    echo 1 >/logs/verifier/reward.txt
fi
