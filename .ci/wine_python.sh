# Sourced after copy.sh: `make_wine_python PACKAGE...` installs Python for Windows, and `wine_python` runs it under Wine.
export WINEPREFIX=$scratch/wine WINEDEBUG=-all

install_for_wine() {
    python -m pip install -qq --no-compile --target "$scratch/windows/Lib/site-packages" --python-version 3.11 \
        --platform win_amd64 --only-binary :all: "$@"
}

make_wine_python() {
    local prefix=$scratch/windows
    micromamba create --yes --quiet --no-pyc --prefix "$prefix" --platform win-64 --override-channels -c conda-forge python=3.11
    # pip decides by this system which dependencies apply, so those that only Windows needs are named.
    install_for_wine colorama tzdata "$@"
    # These flags match the wheel's, so zig need not build MinGW's libraries a second time.
    python -m ziglang cc -target x86_64-windows-gnu -O2 -g0 -s -pthread -shared "$checkout/.ci/wine_random.c" -o "$prefix/bcryptprimitives.dll"
    trap 'wineserver --kill || true; rm -rf "$scratch"' EXIT # it ends only the processes of this WINEPREFIX
    WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10
}

# NumPy needs Microsoft's C library instead of Wine's. Python under Wine can use a pipe, but not a file, for its streams.
wine_python() {
    : | WINEDLLOVERRIDES=ucrtbase=n WINEPATH=$scratch/windows/Library/bin wine "$scratch/windows/python.exe" "$@" 2>&1 | cat
}
