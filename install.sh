#!/bin/sh
# Installs Potluck for this user on Linux or macOS, with a Python of its own. Run it again to upgrade.
set -eu

release='' # A release's copy of this script has its own address here.
uv_version=0.14.0
app=${XDG_DATA_HOME:-$HOME/.local/share}/potluck-app
bin=$HOME/.local/bin
mark='# Added by Potluck'

usage() {
    cat <<'TEXT'
Usage: sh install.sh [OPTION]...
  --from SOURCE   A release's URL or folder, a clone, or git+URL. Default: where this script is from
  --join CODE     Then run a node that joins a cluster. `potluck invite` there gives the code
  --service       Run the node as a service, and not in this terminal
  --train         Add what training needs, which can be several GB
  --uninstall     Remove Potluck. The node's identity, settings and models stay
TEXT
}

say() { printf '%s\n' "$*" >&2; }
fail() { say "Error: $*"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

download() { # To standard output.
    if has curl; then curl -LsSf --connect-timeout 15 --retry 2 "$1"
    elif has wget; then wget -q -T 15 -t 3 -O - "$1"
    else say "Downloading needs curl or wget."; return 1
    fi
}

download_uv() {
    name=uv-$(uname -m)-unknown-linux-gnu
    if [ "$(uname -s)" = Darwin ]; then # Under Rosetta, uname names an Intel processor.
        name=uv-x86_64-apple-darwin
        [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" != 1 ] || name=uv-aarch64-apple-darwin
    fi
    url=${UV_INSTALLER_GITHUB_BASE_URL:-https://github.com}/astral-sh/uv/releases/download
    url=$url/$uv_version/$name.tar.gz
    download "$url" >"$work/uv.tar.gz" && expected=$(download "$url.sha256") || return 1
    if has sha256sum; then found=$(sha256sum <"$work/uv.tar.gz")
    else found=$(shasum -a 256 <"$work/uv.tar.gz")
    fi
    [ "${found%% *}" = "${expected%% *}" ] || fail "$url doesn't match its SHA-256. Try again."
    tar -xzf "$work/uv.tar.gz" -C "$work" && mv "$work/$name/uv" "$app/uv"
}

get_uv() {
    [ -x "$app/uv" ] && return
    say "Fetching uv, which installs Python and Potluck."
    download_uv && return
    say "Trying this machine's pip instead."
    if ! python3 -m pip install --quiet --no-user --target "$work/pip" "uv==$uv_version" 2>"$work/log"; then
        fail "uv can't be fetched. Check the network and any proxy, then run this again."
    fi
    mv "$work/pip/bin/uv" "$app/uv"
}

make_environment() {
    "$app/venv/bin/python" -c '' 2>/dev/null && return
    export UV_PYTHON_INSTALL_DIR="$app/python"
    "$app/uv" venv --quiet --clear --no-project --managed-python --python 3.12 "$app/venv" 2>"$work/log" && return
    say "Python can't be downloaded, so this machine's is used."
    if ! "$app/uv" venv --quiet --clear --no-project --no-managed-python --python '>=3.11' "$app/venv"; then
        cat "$work/log" >&2
        fail "There is no Python 3.11 or later. Check the network, or install one."
    fi
}

requirement() { # What uv should install, for a source.
    case $1 in git+* | *.whl | *.zip | *.tar.gz) printf '%s' "$1"; return ;; esac
    if [ -f "$1/pyproject.toml" ]; then printf '%s' "$1"; return; fi
    case $1 in *://*) index=$(download "$1/index.html") ;; *) index=$(cat "$1/index.html" 2>/dev/null) ;; esac ||
        fail "$1 is neither a release nor a clone of Potluck. Check it, and the network."
    wheel=$(printf '%s\n' "$index" | sed -n 's/.*href="\(potluck-[0-9][^"]*\)".*/\1/p' | tail -n 1)
    [ -n "$wheel" ] || fail "$1/index.html lists no wheel of Potluck."
    printf '%s/%s' "$1" "$wheel"
}

profiles() { # The start-up files of this user's shell.
    case ${SHELL:-} in
    */zsh) printf '%s\n' "${ZDOTDIR:-$HOME}/.zshrc" ;;
    */fish) printf '%s\n' "$HOME/.config/fish/conf.d/potluck.fish" ;;
    *)
        printf '%s\n' "$HOME/.profile" "$HOME/.bashrc"
        [ ! -f "$HOME/.bash_profile" ] || printf '%s\n' "$HOME/.bash_profile"
        ;;
    esac
}

add_to_path() {
    mkdir -p "$bin"
    if [ -e "$bin/potluck" ] && [ ! -L "$bin/potluck" ]; then
        mv "$bin/potluck" "$bin/potluck.before"
        say "Another potluck was in $bin. It is now potluck.before."
    fi
    ln -sf "$app/venv/bin/potluck" "$bin/potluck"
    case :$PATH: in *:"$bin":*) return ;; esac
    # shellcheck disable=SC2016 # The variables are for that shell to expand.
    line='export PATH="$HOME/.local/bin:$PATH"'
    profiles | while read -r file; do
        mkdir -p "${file%/*}"
        grep -qsF "$mark" "$file" || printf '\n%s %s\n' "$line" "$mark" >>"$file"
    done
    say "New terminals will find potluck. In this one, first run: $line"
}

uninstall() {
    # The service may be another installation's.
    file=$("$app/venv/bin/potluck" service status --json 2>/dev/null | sed -n 's/.*"file":"\([^"]*\)".*/\1/p')
    if grep -qsF "$app/venv" "$file"; then "$app/venv/bin/potluck" service uninstall; fi
    [ "$(readlink "$bin/potluck")" != "$app/venv/bin/potluck" ] || rm "$bin/potluck"
    profiles | while read -r file; do
        if grep -qsF "$mark" "$file"; then
            file=$(readlink -f "$file")
            cp -p "$file" "$file.potluck"
            grep -vF "$mark" "$file" >"$file.potluck" || :
            mv "$file.potluck" "$file"
        fi
    done
    rm -rf "$app"
    say "Potluck is removed. The node's identity, settings and models are kept."
}

main() {
    source=$release join='' service='' extra=''
    if [ -z "$source" ] && [ -f "$0" ]; then source=$(dirname "$0"); fi
    while [ $# -gt 0 ]; do
        case $1 in
        --from | --join)
            [ $# -gt 1 ] || fail "$1 needs a value."
            if [ "$1" = --from ]; then source=${2%/}; else join=$2; fi
            shift
            ;;
        --service) service=1 ;;
        --train) extra='[train]' ;;
        --uninstall) uninstall; return ;;
        -h | --help) usage; return ;;
        *) say "Error: There is no option $1."; usage >&2; exit 2 ;;
        esac
        shift
    done
    [ -n "$source" ] || fail "This copy doesn't know where Potluck is. Add --from with its URL."
    if [ -d "$source" ]; then source=$(cd "$source" && pwd); fi
    wanted=$(requirement "$source")

    mkdir -p "$app" || fail "Can't make $app. Check who owns it, and the free space."
    work=$(mktemp -d "$app/work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    trap 'exit 130' INT TERM
    get_uv
    make_environment
    say "Installing Potluck in $app."
    case $wanted in /*) wanted=file://$(printf '%s' "$wanted" | sed 's/%/%25/g; s/ /%20/g') ;; esac
    "$app/uv" pip install --quiet --no-config --no-cache --compile-bytecode --python "$app/venv" \
        --reinstall-package potluck "potluck$extra @ $wanted" || fail "Potluck wasn't installed, for the reason above."
    add_to_path
    if "$bin/potluck" engine 2>"$work/log"; then cat "$work/log" >&2; else "$bin/potluck" engine install; fi
    rm -rf "$work"

    if [ -n "$join" ]; then export POTLUCK_JOIN="$join"; fi
    if [ -n "$service" ]; then exec "$bin/potluck" service install; fi
    if [ -n "$join" ]; then exec "$bin/potluck" up; fi
    say "Potluck is ready. Try \`potluck demo\`, or \`potluck up\`. Restart any node that is running."
}

main "$@" # Last, so that a download that broke off runs nothing.
