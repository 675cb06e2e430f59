# The README's install, in a venv of its own: with no other extra to hold them back, its packages are newer.
export README_BIN="$PWD/.tools/readme-install/bin"
if [ ! -e .tools/readme-install/.ready ]; then
    python3 -m venv --without-pip .tools/readme-install
    .venv/bin/uv pip install --quiet --python "$README_BIN/python" --editable ".[embed]"
    touch .tools/readme-install/.ready
fi
