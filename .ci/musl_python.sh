# Sourced after copy.sh: `make_musl_python PACKAGE...` builds Debian's Python sources against musl, since neither Debian
# nor conda-forge has such a Python, and `musl_python` runs it.
musl_root=$scratch/musl

musl_apt() {
    apt-get -qq -o APT::Sandbox::User="$(id -un)" -o Dir::Etc::SourceParts="$musl_root/sources" \
        -o Dir::State::Lists="$musl_root/apt" -o Dir::Cache="$musl_root/apt" "$@"
}

make_musl_python() {
    mkdir -p "$musl_root"/{apt/partial,sources}
    local debian=/etc/apt/sources.list.d/debian.sources
    sed 's/^Types: deb$/Types: deb-src/' $debian >"$musl_root/sources/bookworm.sources"
    sed 's/^Suites: .*/Suites: trixie/; /^$/q' $debian >"$musl_root/sources/trixie.sources"
    (
        cd "$musl_root"
        musl_apt update
        musl_apt source --download-only python3.11 zlib
        # The wheels of NumPy and Pillow have packed relocations, which need a newer musl than Debian 12's.
        musl_apt download musl/trixie
        dpkg --extract musl_*.deb libc
        mkdir python zlib
        tar -xf python3.11_*.orig.tar.?z -C python --strip-components 1
        tar -xf zlib_*.orig.tar.?z* -C zlib --strip-components 1
        export CC=musl-gcc CFLAGS="-O0 -fPIC -w"
        (cd zlib && ./configure && make) # Pillow's wheel also needs it
        cd python
        # The build would take this system's multiarch name, which says glibc, for the names of extension modules.
        sed -i 's/^ *MULTIARCH=$($CC --print-multiarch.*/MULTIARCH=/; s/^\( *\)PLATFORM_TRIPLET=`grep.*/\1PLATFORM_TRIPLET=x86_64-linux-musl/' configure
        # Python's setup.py would compile its modules against glibc's headers, so those that are needed are built in.
        modules="array|binascii|fcntl|math|select|termios|unicodedata|zlib|_(contextvars|csv|datetime|opcode|posixsubprocess"
        modules+="|queue|random|socket|struct|blake2|md5|sha[0-9]+)"
        sed -En "s/^#(($modules) )/\1/p" Modules/Setup >Modules/Setup.local
        ./configure OPT= CPPFLAGS="-I$musl_root/zlib" LDFLAGS="-L$musl_root/zlib -Wl,-rpath,$musl_root/zlib" PKG_CONFIG=false
        make pybuilddir.txt
    ) >/dev/null
    python -m pip install -qq --target "$musl_root/site" --python-version 3.11 --only-binary :all: \
        --platform musllinux_1_2_x86_64 "$@"
}

musl_python() { PYTHONPATH=$musl_root/site "$musl_root/libc/usr/lib/x86_64-linux-musl/libc.so" "$musl_root/python/python" "$@"; }
