# A real desktop for the waa tests: an X server, and the clipboard that pasted text goes through.
if ! command -v Xvfb >/dev/null || ! command -v xclip >/dev/null; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends xvfb xclip >/dev/null
fi
