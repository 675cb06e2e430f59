# PostgreSQL's programs, for the sweep's tests. They start a server of their own, on 127.0.0.1.
find_postgres() {
    local folder
    for folder in /usr/lib/postgresql/*/bin "$PWD/.tools/postgres/bin"; do
        if [ -x "$folder/initdb" ]; then export POSTGRES_BIN="$folder"; fi
    done
    [ -n "${POSTGRES_BIN:-}" ]
}

if ! find_postgres; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends postgresql >/dev/null
    else
        micromamba create -y -q -p "$PWD/.tools/postgres" -c conda-forge postgresql
    fi
    find_postgres
fi
