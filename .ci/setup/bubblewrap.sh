# The sandbox that confines OpenClaw. Source it.
if ! command -v bwrap >/dev/null; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends bubblewrap >/dev/null
    else
        [ -x "$PWD/.tools/bubblewrap/bin/bwrap" ] ||
            micromamba create -y -q -p "$PWD/.tools/bubblewrap" -c conda-forge bubblewrap
        export PATH="$PATH:$PWD/.tools/bubblewrap/bin"
    fi
fi
