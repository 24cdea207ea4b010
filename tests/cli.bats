#!/usr/bin/env bats
# The command-line contract: streams, exit statuses, and one clear line for each failure.

setup_file() {
	PATH=${BOLT_BIN:-$BATS_TEST_DIRNAME/../build/bin}:$PATH
	export PATH BOLT_MODEL=$BATS_FILE_TMPDIR/tiny.gguf
	bolt-convert --stand-in tiny -o "$BOLT_MODEL"
}

setup() {
	cd "$BATS_TEST_TMPDIR" || return
	export HOME=$PWD
	unset XDG_CONFIG_HOME XDG_CACHE_HOME HF_HOME HF_HUB_CACHE
}

# fails STATUS CAUSE COMMAND...: it exits so, with one line on stderr that names the cause.  Its stdout is in ./out.
fails() {
	local got=0
	"${@:3}" >out 2>err || got=$?
	cat err
	[ "$got" -eq "$1" ] && [ "$(wc -l <err)" -eq 1 ] && grep -qF -- "$2" err
}

greedy() {
	bolt-run --device cpu --tokens --temp 0 --ignore-eos "$@"
}

@test "every option of --help is in the manual" {
	for program in bolt-run bolt-draft bolt-tokenize bolt-bench bolt-convert bolt-serve bolt-fit; do
		"$program" --version | grep -q "^$program [0-9]"
		"$program" --help | sed -n 's/^  .\{4\}--\([a-z-]*\).*/\1/p' >options
		[ -s options ]
		while read -r option; do
			grep -qE -- "Fl -$option( |\$)" "$BATS_TEST_DIRNAME/../man/$program.1"
		done <options
	done
}

@test "mistakes of usage exit 2" {
	fails 2 'unknown option --fast' bolt-run --fast
	fails 2 'unknown option -Z' bolt-tokenize -dZ
	fails 2 '-n needs a value' bolt-run -n
	fails 2 'from 0 to 1' bolt-run --top-p 1.5
	fails 2 'whole number' bolt-run -t 0
	fails 2 'whole number' bolt-run --seed -1
	fails 2 "'nan' is not" bolt-run --temp nan
	fails 2 'auto|cpu|cuda' bolt-run --device tpu
	fails 2 'not a size' bolt-run --memory 3X
	fails 2 'exclude each other' bolt-run --tokens --logits
	fails 2 'usage:' bolt-bench
	fails 2 'context of 512' bolt-bench micro -c 100
	fails 2 'usage:' bolt-convert --stand-in
	fails 2 'tiny, slice or full' bolt-convert --stand-in huge -o x
}

@test "text goes to one line of ids and back" {
	printf 'a b\n\nc' >text
	[ "$(bolt-tokenize <text | wc -l)" -eq 1 ]
	bolt-tokenize text - text </dev/null | bolt-tokenize -d -z >back
	printf 'a b\n\nc\0\0a b\n\nc\0' | cmp - back
}

@test "decoding does not wait for the end of a line" {
	coproc bolt-tokenize -d 3>&-
	printf '1097 1098 10' >&"${COPROC[1]}"
	read -r -t 60 -n 2 text <&"${COPROC[0]}"
	printf '99\n' >&"${COPROC[1]}"
	read -r -t 60 -n 1 more <&"${COPROC[0]}"
	[ "$text$more" = abc ]
}

@test "an empty line gives an empty line" {
	for stage in 'bolt-tokenize --chat' 'bolt-tokenize --chat -d' 'bolt-run --tokens' bolt-run; do
		echo | $stage | cmp - <(echo)
	done
}

@test "lines saved on Windows, or typed loosely, read the same" {
	printf '5 6\n\n7\n' | greedy -n 3 >clean
	printf '\357\273\277 5\t 6 \r\n \r\n7' | greedy -n 3 | cmp - clean
	request='{"messages": [{"role": "user", "content": "a"}]}'
	printf '\357\273\277%s\r\n' "$request" | bolt-tokenize --chat | cmp - <(echo "$request" | bolt-tokenize --chat)
	printf '\377\3765\0\n\0' | fails 1 UTF-16 greedy
	printf '5\r6\r' | fails 1 'bare CR' greedy
}

@test "the stages make a pipeline" {
	for ask in one two three; do
		jq -nc --arg ask "$ask" '{messages: [{role: "user", content: $ask}]}'
	done | bolt-tokenize --chat | greedy -j 2 -n 9 | bolt-tokenize --chat -d | jq -c 'select(.content != "")' >replies
	[ "$(wc -l <replies)" -eq 3 ]
}

@test "a bad line is named, and the lines before it are answered" {
	echo '5 8192' | fails 1 'line 1: token id 8192 is out of range' bolt-run --tokens
	echo 99999999999999999999999 | fails 1 'out of range' bolt-tokenize -d
	echo '5,6' | fails 1 "'5,6' is not a token id" bolt-run --logits
	printf '5\n6\n-7\n8\n' | fails 1 "line 3: '-7'" bolt-run --device cpu --logits -j 4
	[ "$(wc -c <out)" -eq $((2 * (128 + 4 * 8192))) ]
	printf '\n{"messages": [}\n' | fails 1 'line 2: not valid JSON' bolt-tokenize --chat
	echo '{"messages": [{"content": "a"}]}' | fails 1 'message 1 has no role' bolt-tokenize --chat
	printf '[%.0s' {1..5000} | fails 1 'depth' bolt-tokenize --chat
	printf 'caf\351' | fails 1 'not UTF-8' bolt-run
	fails 1 'absent: No such file' bolt-tokenize absent
}

@test "the context is used to its last token, and no further" {
	seq -s ' ' 65 | fails 1 'prompt of 65 tokens is longer than the context of 64' greedy -c 64
	seq -s ' ' 64 | fails 1 'no room for a reply' greedy -c 64
	seq -s ' ' 64 | bolt-run --logits -c 64 >/dev/null
	seq -s ' ' 60 | fails 0 'the context is full' greedy -c 64
	[ "$(wc -w <out)" -eq 4 ]
	echo 5 | fails 0 'cut short' greedy -n 2
	fails 1 "more than this model's 262144" greedy -c 262145
}

@test "a model that is missing or damaged gets one line" {
	head -c 100000 "$BOLT_MODEL" >header.gguf
	head -c -1000 "$BOLT_MODEL" >short.gguf
	echo '<html>' >page.gguf
	: >empty.gguf
	mkdir folder
	fails 1 truncated bolt-run -m header.gguf -p a
	fails 1 truncated bolt-run -m short.gguf -p a
	fails 1 'not a GGUF' bolt-tokenize -m page.gguf
	fails 1 'is empty' bolt-bench -m empty.gguf micro
	fails 1 'neither a config.json nor a GGUF' bolt-run -m folder
	fails 1 'No such file' bolt-run -m folder/absent.gguf
	fails 1 'bolt-convert --pull bolt' bolt-run -m bolt
}

@test "too little memory is refused, and nearly too little is announced" {
	fails 1 'too little memory' bolt-run --memory 10M -p a
	fails 1 'too little memory' bolt-run --memory 200M -c 262144 -p a
	bolt-convert --stand-in tiny --experts 400 -o wide.gguf
	echo 5 | greedy -m wide.gguf -n 2 >roomy
	echo 5 | greedy -m wide.gguf -n 2 --memory 120M 2>err | cmp - roomy
	grep -q 'read from disk' err
}

@test "the device is announced unless it was chosen" {
	echo 5 | fails 0 'running on the CPU' bolt-run --logits
	taskset -c "$(taskset -pc $$ | grep -oE '[0-9]+$')" bolt-run --logits <<<5 2>&1 >/dev/null | grep -q ', 1 thread)'
	fails 1 'device cuda: ' bolt-run --device cuda -p a
	fails 1 "no 'mmx' kernels" bolt-run --kernels mmx -p a
}

@test "a closed pipe ends a stage quietly, and a full disk does not" {
	(trap '' PIPE && echo 5 | greedy 2>err | head -c 1 >/dev/null)
	echo 5 | greedy 2>>err | head -c 1 >/dev/null
	[ ! -s err ]
	fails 1 'No space left' sh -c 'echo 5 | bolt-run --device cpu --tokens >/dev/full'
	fails 1 'No space left' sh -c 'echo a | bolt-tokenize >/dev/full'
}

@test "the model comes from the config file" {
	ln -s "$BOLT_MODEL" linked.gguf
	mkdir -p .config/bolt
	fails 1 'no model' env -u BOLT_MODEL bolt-tokenize
	printf '\357\273\277# mine\r\n\r\nModel: ~/linked.gguf\r\n' >.config/bolt/config.yaml
	[ "$(printf a | env -u BOLT_MODEL bolt-tokenize)" = 1097 ]
	printf 'model: a\nmodle: b\n' >.config/bolt/config.yaml
	fails 1 'config.yaml: line 2' env -u BOLT_MODEL bolt-tokenize
}

@test "micro gives one record for each test" {
	bolt-bench micro -p 20 -n 17 -d 70 -r 2 | jq -c 'select(.tok_s > 0) | [.test, .tokens, .depth, (.runs | length)]' >got
	printf '%s\n' '["decode",17,70,2]' '["rows8",16,70,2]' '["prefill",20,70,2]' | cmp - got
}

@test "a stand-in follows its seed, and a failed write harms nothing" {
	bolt-convert --stand-in tiny -o same.gguf
	bolt-convert --stand-in tiny --seed 2 -o other.gguf
	cmp "$BOLT_MODEL" same.gguf
	[ "$(cksum <same.gguf)" != "$(cksum <other.gguf)" ]
	fails 1 'too large' sh -c 'ulimit -f 100; bolt-convert --stand-in tiny --seed 2 -o same.gguf'
	fails 1 'GiB of disk' bolt-convert --stand-in --hidden 32768 --experts 4096 --expert-width 32768 -o same.gguf
	cmp "$BOLT_MODEL" same.gguf
	[ -z "$(find . -name '*.part')" ]
}
