# Sourced by the other scripts. Creates .venv on first use, or when pyproject.toml has changed, and puts it on PATH.
# $1 names the extras to install, such as [dev].
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${IWAE_VENV:-$root/.venv}
stamp=$venv/installed${1:+-dev}.toml
if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    python=${PYTHON:-python3} remedy="set PYTHON to a newer interpreter"
    [ ! -x "$venv/bin/pip" ] || python=$venv/bin/python remedy="remove $venv"
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 15))'; then
        echo "iwae-dist: Python 3.15 or later is required, but $python is $("$python" -V 2>&1); $remedy" >&2
        exit 2
    fi
    echo "Installing into $venv; torch is a download of several GB" >&2
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    "$venv/bin/pip" install --editable "$root${1:-}" >&2
    cp "$root/pyproject.toml" "$stamp"
fi
export PATH=$venv/bin:$PATH
