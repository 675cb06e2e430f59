# Installs OpenClaw and a Node that it accepts under .tools/, and exports where they are. Source it.
export CLAWLOOP_TEST_OPENCLAW="$PWD/.tools/openclaw-2026.9.6"
if [[ ! -e $CLAWLOOP_TEST_OPENCLAW/installed ]]; then
    rm -rf "$CLAWLOOP_TEST_OPENCLAW"
    micromamba create --yes --quiet --prefix "$CLAWLOOP_TEST_OPENCLAW" --channel conda-forge "nodejs>=26.1" >/dev/null &&
        PATH="$CLAWLOOP_TEST_OPENCLAW/bin:$PATH" npm install --global --prefix "$CLAWLOOP_TEST_OPENCLAW" \
            --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel error openclaw@2026.9.6 >/dev/null &&
        touch "$CLAWLOOP_TEST_OPENCLAW/installed"
fi
