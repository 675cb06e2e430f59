# Installs Claude Code and Codex CLI under .tools/, and exports where they are. Source it.
# Both are native programs, so only installing them needs Node. Neither is run here.
export CLAWLOOP_TEST_CODING_AGENTS="$PWD/.tools/claude-code-2.1.358-codex-0.177.4"
if [[ ! -e $CLAWLOOP_TEST_CODING_AGENTS/installed ]]; then
    rm -rf "$CLAWLOOP_TEST_CODING_AGENTS"
    command -v npm >/dev/null ||
        micromamba create --yes --quiet --prefix "$CLAWLOOP_TEST_CODING_AGENTS" --channel conda-forge nodejs >/dev/null
    PATH="$PATH:$CLAWLOOP_TEST_CODING_AGENTS/bin" npm install --prefix "$CLAWLOOP_TEST_CODING_AGENTS" \
        --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel error \
        @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4 >/dev/null &&
        touch "$CLAWLOOP_TEST_CODING_AGENTS/installed"
fi
