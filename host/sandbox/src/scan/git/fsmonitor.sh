#!/bin/sh
# Names every tracked file as changed, except those that the cell hides. If it fails, git looks at all of them.
unset GIT_LITERAL_PATHSPECS GIT_GLOB_PATHSPECS GIT_NOGLOB_PATHSPECS GIT_ICASE_PATHSPECS
# With that cache, git would also rely on this for new files.
[ "$1" = 2 ] && [ "$(git config --bool core.untrackedCache 2>/dev/null)" = false ] || exit 1
printf 'TOKEN\0'
exec git -c core.fsmonitor= ls-files -z -- :/
