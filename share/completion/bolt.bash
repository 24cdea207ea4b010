# shellcheck shell=bash
# Completion for bash.  Options and their choices come from each program's --help; anything else is a file.
_bolt() {
	local words help
	help=$("$1" --help 2>/dev/null)
	if [[ $2 == -* ]]; then
		words=$(grep -oP '^  (-., |    )\K--[\w-]+' <<<"$help")
	elif [[ $3 == --* ]]; then
		words=$(grep -oP -- "^  (-., |    )\Q$3\E \K\S*\|\S*" <<<"$help" | tr '|' '\n' | grep -v '[[:upper:]]')
	elif [[ $3 != -* && $1 == *bolt-bench ]]; then
		words=$(head -1 <<<"$help" | grep -oP '[]|] \K[a-z]+')
	fi
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")
}

complete -o default -F _bolt bolt-bench bolt-convert bolt-draft bolt-fit bolt-run bolt-serve bolt-tokenize
